"""What the server and its clients agree on. Private: the public names are in `fedpareto`."""
