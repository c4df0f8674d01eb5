"""What a site does for differential privacy and secure sums. `guard.py` is the way in."""
