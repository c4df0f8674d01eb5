"""What `fedpareto check` shows."""
