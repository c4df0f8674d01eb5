"""Studies of many runs: comparisons and fronts."""
