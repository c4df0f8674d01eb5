"""One file for each exchange between the server and a site."""
