"""What a recording says of a tensor's values. ``capture`` writes these, and ``replay.tensors`` reads them.

{"kind": "constant", "value": 0}
{"kind": "kept", "blob": HASH}                          its elements' bytes, in row-major order
{"kind": "quantiles", "points": [...], "whole": false}  at ``PROBABILITIES``; if whole, they are rounded to integers
{"kind": "bits"}                                        random bits, as packed weights and hashes have
"""

import math

ALIGNMENT = 64  # A tensor's address keeps its remainder by this. Compilers specialise kernels on it.

# They are evenly spaced for a normal distribution, and so are closer together in the tails. The ends are the extremes.
PROBABILITIES = (0.0, *(math.erfc(-step / 4 / math.sqrt(2)) / 2 for step in range(-15, 16)), 1.0)
