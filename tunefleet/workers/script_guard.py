"""Lets a script define a workload and tune it, with no ``if __name__ == "__main__"``.

A worker imports that script to find the workload. The import is stopped where the script calls ``tunefleet.tune``.
"""

import contextlib
from collections.abc import Iterator

_importing = False


class ReachedTune(BaseException):
    """The script has got to its call of ``tune``. All that the worker needs is defined by then."""


@contextlib.contextmanager
def importing() -> Iterator[None]:
    global _importing
    _importing = True
    try:
        yield
    finally:
        _importing = False


def stop_if_importing() -> None:
    if _importing:
        raise ReachedTune
