"""Decides what each worker does next, and carries that out on local processes or a Ray cluster."""
