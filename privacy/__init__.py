"""Differential privacy and secure sums: the site's half and the server's half of each."""
