"""Tiles that TileLang's Carver recommends for a GEMM."""

from __future__ import annotations

import functools
import math
import warnings
from typing import Any

from tunefleet.backends import interception
from tunefleet.errors import BadInput, Unavailable
from tunefleet.model import Config, dtype_name

_NEWEST_SM = 90  # the last architecture for which Carver has tensor-core tiles


def carver_space(M: int, N: int, K: int, dtype: Any = "float16", *, top: int = 10) -> list[Config]:
    """Carver's best ``top`` configs for ``[M, K] @ [N, K].T`` on this process's GPU, the best first.

    Each has ``BM``, ``BN``, ``BK``, ``stages``, ``threads`` and ``panel``, the width for ``T.use_swizzle`` or 0 for
    none. Carver asks the device, so call this within a ``space`` or ``hints`` function. It has tensor-core tiles for
    16-bit floats up to Hopper only, and otherwise the list is empty. On a newer GPU it says so.
    """
    if not all(type(size) is int and size > 0 for size in (M, N, K, top)):
        raise BadInput(f"M, N, K and top must be whole numbers above zero, not {M!r}, {N!r}, {K!r} and {top!r}")
    # Carver only offers tiles that divide the sizes, such as 40 rows for M = 1000, which no tensor core takes.
    # So each size is rounded up to a power of two.
    rounded = (max(16, 1 << (size - 1).bit_length()) for size in (M, N, K))
    return list(_hints(*rounded, dtype_name(dtype), top))


def _tell_user(message: str) -> None:
    if interception.observer is None:
        warnings.warn(message, stacklevel=1)
    else:
        interception.observer.note(message)


@functools.lru_cache(maxsize=256)
def _hints(M: int, N: int, K: int, dtype: str, top: int) -> tuple[Config, ...]:
    from tilelang.carver.arch import get_arch
    from tilelang.carver.template import MatmulTemplate

    try:
        device = get_arch("cuda")
    except (RuntimeError, ValueError) as error:
        raise Unavailable(f"Carver needs an NVIDIA GPU in the process that asks for hints: {error}") from None
    if device.sm_version > _NEWEST_SM:
        _tell_user(
            f"TileLang's Carver knows no GPU past sm_{_NEWEST_SM}, so it gives no configs for sm_{device.sm_version}"
        )
        return ()
    template = MatmulTemplate(M=M, N=N, K=K, trans_B=True, in_dtype=dtype, out_dtype=dtype, accum_dtype="float32")
    configs = (
        Config(
            BM=int(hint.block[0]),
            BN=int(hint.block[1]),
            BK=int(hint.rstep[0]),
            stages=int(hint.pipeline_stage),
            threads=int(32 * math.prod(hint.block) // math.prod(hint.warp)),
            panel=int(getattr(hint.rasterization_plan, "panel_width_", None) or 0),
        )
        for hint in template.with_arch(device).recommend_hints(topk=top) or ()
        if hint.use_tc
    )
    return tuple(dict.fromkeys(configs))
