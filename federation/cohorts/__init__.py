"""The clients of one round, as an algorithm sees them."""
