"""Turns what a recording holds back into a kernel and its arguments."""
