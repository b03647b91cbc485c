"""In the child: decides whether a run gave the right result and kept to its own memory."""
