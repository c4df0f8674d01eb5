"""Studies of many runs: comparisons, fronts and searches."""
