"""The store: every trial and every winner, in SQLite or PostgreSQL."""
