"""The scheduler's decisions, as a state machine: events in, instructions out, and no I/O or clock."""
