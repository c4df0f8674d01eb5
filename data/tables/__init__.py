"""Spreadsheets: cells from a file, columns from cells, and a model's inputs from columns."""
