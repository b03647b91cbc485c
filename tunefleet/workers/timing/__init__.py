"""In the child: the timing methods, and how many samples to take."""
