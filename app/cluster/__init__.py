"""Simulations and studies on a Ray cluster. Only `ray_cluster.py` imports Ray."""
