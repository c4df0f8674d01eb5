"""A script for each worked example of CONTRIBUTING.md. It runs on a copy with that example."""
