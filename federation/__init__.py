"""How a server and its clients work together: queries, membership and cohorts."""
