"""Averaging the clients' updates, plainly or robustly."""

from .averager import Averager

__all__ = ["Averager"]
