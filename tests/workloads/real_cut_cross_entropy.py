"""cut-cross-entropy 25.1.1, untouched: pruners with a cost model, and gradients summed in bfloat16 under locks.

The library autotunes only with CCE_AUTOTUNE=1 in the environment.
"""

import torch
import torch.nn.functional as F
from cut_cross_entropy import linear_cross_entropy

import tunefleet


def reference(embeddings, classifier, labels):
    return F.cross_entropy(embeddings.float() @ classifier.float().T, labels)


@tunefleet.workload(linear_cross_entropy, reference=reference, backward=True)
def loss(tokens=1024, vocabulary=8192, width=512):
    embeddings = torch.randn(tokens, width).bfloat16()
    classifier = (torch.randn(vocabulary, width) / width**0.5).bfloat16()
    return embeddings, classifier, torch.randint(vocabulary, (tokens,))
