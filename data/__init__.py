"""Data sources, tables and partitions. Private: users choose among them in the experiment."""
