"""Starts, watches and replaces the killable children. This side never runs the user's code."""
