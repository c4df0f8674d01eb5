"""Scoring a client's models and baselines on its own rows."""
