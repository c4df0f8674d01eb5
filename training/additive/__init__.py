"""A site's work for the additive model: its sums over rows, and its refit."""
