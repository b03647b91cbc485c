"""Keeps ``torch.compile`` out of tunefleet's own code."""

from __future__ import annotations

import functools
import sys
from typing import Any


@functools.cache
def hide_from_dynamo(function: Any) -> None:
    """Otherwise it would try to compile this function, and all that it calls, when a compiled function calls it."""
    frames = sys.modules["torch"]._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
