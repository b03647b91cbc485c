"""conch-triton-kernels 1.3, untouched: two kernels that write bools, and an integer result of no fixed length."""

import torch
from conch.ops.vision.nms import nms

import tunefleet


def reference(boxes, scores, threshold):
    low = torch.maximum(boxes[:, None, :2], boxes[None, :, :2])
    high = torch.minimum(boxes[:, None, 2:], boxes[None, :, 2:])
    shared = (high - low).clamp(min=0).prod(-1)
    areas = shared.diagonal()
    overlaps = (shared / (areas[:, None] + areas[None, :] - shared) > threshold).tolist()
    kept = []
    for box in scores.argsort(descending=True, stable=True).tolist():
        if not any(overlaps[box][other] for other in kept):
            kept.append(box)
    return torch.tensor(kept, device=boxes.device)


@tunefleet.workload(nms, reference=reference)
def suppression(boxes=500):
    # With whole coordinates, no overlap is within a rounding error of the threshold.
    corners, sizes = torch.randint(60, (boxes, 2)), torch.randint(5, 20, (boxes, 2))
    return torch.cat([corners, corners + sizes], 1).float(), torch.rand(boxes), 0.30005
