"""Averaging the clients' updates, plainly or robustly."""
