"""A store's contents in forms for people and for other tools."""
