"""Writes a recording, from inside the program that is being recorded."""
