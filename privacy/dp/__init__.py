"""Differential privacy: clipping, noise, the accountant and the ledger."""
