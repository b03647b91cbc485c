"""The timing methods, and how many samples to take. This runs in a worker's child process."""
