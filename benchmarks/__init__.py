"""Speed and memory. `make benchmark` runs every part; docs/speed.md has the figures."""
