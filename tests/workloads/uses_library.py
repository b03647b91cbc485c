import library
import torch

import tunefleet

tunefleet.override("library:shift", tunefleet.grid(BLOCK=[16, 32, 64]), key=["n"])
tunefleet.override("library:scale", [dict(BLOCK=13), dict(BLOCK=6, num_warps=1)])


def inputs(N):
    return (torch.randn(N),)


doubled = tunefleet.workload(library.doubled, reference=lambda x: 2 * x, backward=True)(inputs)
shifted = tunefleet.workload(library.shifted, reference=lambda x: x + 1)(inputs)
follows = tunefleet.workload(library.follows_the_winner, reference=lambda x: 2 * x)(inputs)
follows_with_backward = tunefleet.workload(library.follows_the_winner, reference=lambda x: 2 * x, backward=True)(inputs)
hopeless = tunefleet.workload(library.doubled, reference=lambda x: 3 * x, backward=True)(inputs)
