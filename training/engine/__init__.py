"""Local training: lanes, the steps that they take, and the two ways to run them."""
