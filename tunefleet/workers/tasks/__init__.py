"""In the child: its main loop, and one module for each task that it can be sent."""
