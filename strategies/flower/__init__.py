"""The algorithms as Flower strategies, for fedpareto's clients and for the user's own."""
