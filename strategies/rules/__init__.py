"""The weighting rules. A rule maps a Gram matrix and losses to the objectives' weights."""
