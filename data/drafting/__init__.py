"""Describing a site's table, and drafting an experiment from such descriptions."""
