"""Issuing the certificates of a federation."""
