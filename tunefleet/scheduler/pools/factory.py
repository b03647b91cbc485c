"""Chooses a job's pool."""

from tunefleet.scheduler.options import Options
from tunefleet.scheduler.pools.base import Pool
from tunefleet.workers.protocol import Setup


def open_pool(setup: Setup, options: Options) -> Pool:
    """Each pool is imported only when it is used, because Ray takes seconds to load."""
    if options.ray:
        from tunefleet.scheduler.pools.ray_pool import RayPool

        return RayPool(setup, options)
    from tunefleet.scheduler.pools.local import LocalPool

    return LocalPool(setup, options)
