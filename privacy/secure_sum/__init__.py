"""Secure sums: masks that each site adds, and that cancel at the server."""
