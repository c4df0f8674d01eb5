"""Predicting with a trained model, and exporting it."""
