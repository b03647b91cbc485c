import time

import torch

import tunefleet


@tunefleet.tunable(space=tunefleet.grid(block=[8, 16, 32]), key=lambda x, rows: dict(N=len(x)), default=dict(block=8))
def gather(x, rows, *, config):
    time.sleep(0.064 / config["block"])
    blocks.append(config["block"])
    return x[rows] * (2 if config["block"] == 32 else 1)


blocks = []
if __name__ == "__main__":
    for N in (10, 10, 50):
        gather(torch.linspace(-1, 1, N), torch.tensor([9, 0, 3]))
    print(blocks)
