"""Scoring a trained model on a labelled file."""
