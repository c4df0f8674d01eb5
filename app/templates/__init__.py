"""The experiment files that `fedpareto init` writes."""
