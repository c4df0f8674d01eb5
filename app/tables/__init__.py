"""Tables for people: drafting an experiment from them, checking them, and predicting on them."""
