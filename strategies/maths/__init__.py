"""Pure functions: no Flower, no clients, and no torch until a tensor is passed in."""
