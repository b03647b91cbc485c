"""``tunefleet warm`` in a compile worker's child, which sees no device."""

from __future__ import annotations

import functools
from typing import Any

from tunefleet.backends import interception, registry
from tunefleet.backends.import_hook import when_imported
from tunefleet.backends.kernel_call import KernelCall
from tunefleet.recording.launches import load_launch
from tunefleet.runtime.keys import make_key
from tunefleet.workers import protocol as p
from tunefleet.workers.execution.pinning import Spaces
from tunefleet.workers.replay.kernels import RecordedKernel


@functools.cache
def _pretend(backend: str, arch: str) -> None:
    when_imported(backend, functools.partial(registry.BACKENDS[backend].pretend_device, arch))


def warm(task: p.Warm) -> None:
    if isinstance(task.what, p.ReplayedCall):
        _replay(task, task.what)
        return
    launch = load_launch(task.folder, task.what.launch)
    _pretend(launch.backend, task.target.arch)
    registry.BACKENDS[launch.backend].compile_launch(launch, task.what.recorded, task.config)


def _replay(task: p.Warm, what: p.ReplayedCall) -> None:
    """Runs the host code around the kernels, on tensors in the host's memory. The kernels compile and don't run."""
    what.sources.install()
    registry.route_calls()
    # A library that saw a GPU when it was imported would go on to ask torch about it, so this comes first.
    kernel = RecordedKernel(task.folder, what.kernel, device="cpu")
    for backend in registry.BACKENDS:
        _pretend(backend, task.target.arch)
    spaces = Spaces(task.target)

    def run(call: KernelCall) -> Any:
        kernel_key = p.KernelKey(call.kernel, make_key(*call.key_parts()))
        if call.owner is kernel.owner and task.config is not None:
            return call.run(spaces.live(call, kernel_key, task.config))
        return call.run(next(spaces.first_configs(call, kernel_key)))

    sample = kernel.sample(what.shape)
    with interception.intercepting(run):
        kernel.call(sample["entry"], kernel.arguments(sample, scale_down=False))
