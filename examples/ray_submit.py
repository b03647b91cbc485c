"""One file for `ray submit CLUSTER.yaml examples/ray_submit.py`, which ships nothing else.

The cluster's nodes need tunefleet installed. Results go to TUNEFLEET_STORE, or else to the head's own SQLite file.
"""

import torch

import tunefleet


@tunefleet.tunable(space=tunefleet.grid(rows=[32, 128, 512, 2048]), key=lambda x: dict(M=x.shape[0], N=x.shape[1]))
def chunked_softmax(x, *, config):
    return torch.cat([chunk.softmax(-1) for chunk in x.split(config["rows"])])


@tunefleet.workload(chunked_softmax, reference=lambda x: x.double().softmax(-1))
def softmax(M, N=1024):
    return (torch.randn(M, N),)


if __name__ == "__main__":
    for winner in tunefleet.tune(softmax, cases=[dict(M=512), dict(M=2048)], ray="auto").winners:
        print(f"{winner.target.device}  {winner.key}  {winner.config}  {winner.time_us:.1f} µs")
