"""Chooses a job's pool."""

from tunefleet.scheduler.options import Options
from tunefleet.scheduler.pools.base import Pool
from tunefleet.scheduler.pools.brokered_pool import BrokeredPool
from tunefleet.scheduler.pools.local import LocalPool
from tunefleet.workers.protocol import Setup


def open_pool(setup: Setup, options: Options) -> Pool:
    return BrokeredPool(setup, options) if options.ray else LocalPool(setup, options)
