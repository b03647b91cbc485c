"""A recording: the folder in which `tunefleet record` keeps what a program has called."""
