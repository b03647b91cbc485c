"""What runs beside a device: a supervisor, and the killable child that runs the user's code."""
