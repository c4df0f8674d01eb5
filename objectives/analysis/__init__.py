"""The maths of an analysis: odds and hazard ratios, the cohort table and survival curves."""
