"""The experiment: its schema, its file, and the checks that need no data."""

from .experiment import Experiment

__all__ = ["Experiment"]
