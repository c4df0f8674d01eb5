"""How the additive model is trained. docs/algorithms.md explains the method.

The sites' sums are in `training/additive/sums.py`.
"""
