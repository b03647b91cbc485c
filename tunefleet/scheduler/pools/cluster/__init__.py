"""A job's place on a Ray cluster that it shares with other work."""
