"""The ways to run an experiment on one machine."""
