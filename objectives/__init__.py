"""The kinds of label, with their scores, baselines and intervals."""
