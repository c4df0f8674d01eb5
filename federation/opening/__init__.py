"""The opening of a run: who takes part, and on which task."""
