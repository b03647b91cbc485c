"""What runs in the user's process. It loads the standard library only."""
