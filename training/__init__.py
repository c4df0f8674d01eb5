"""A client's own work: its model, its local steps and its scores."""
