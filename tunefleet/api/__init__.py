"""What the commands do, as functions. Nothing here prints."""
