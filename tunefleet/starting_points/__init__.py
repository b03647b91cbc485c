"""Reads the configs that other tools have chosen, for ``--start-from``, and finds the kernels that they fit."""
