"""Workers as processes of this host."""

from __future__ import annotations

from tunefleet.scheduler.options import Options
from tunefleet.scheduler.pools.base import Pool
from tunefleet.scheduler.state import events as e
from tunefleet.workers import host_info
from tunefleet.workers import protocol as p
from tunefleet.workers.supervision.host import Host


class LocalPool(Pool):
    """Holds one ``Host``, which runs this machine's device workers and compile workers."""

    def __init__(self, setup: p.Setup, options: Options) -> None:
        super().__init__(options)
        use_accelerators = self._wants_accelerators and host_info.may_have_accelerator()
        use_cpu = self._wants_cpu or (not use_accelerators and not options.arch)
        if not use_accelerators:
            accelerators: int | None = 0
        elif options.arch:
            accelerators = None  # Open them all, because any of them may be the ones that match.
        else:
            accelerators = options.max_devices
        compilers = max(1, host_info.usable_cores() - 1) if options.compile_workers is None else options.compile_workers
        self._host = Host(setup, accelerators=accelerators, cpu=use_cpu, compilers=compilers)

    @property
    def settled(self) -> bool:
        return all(worker in self.seen or worker in self.problems for worker in self._host.workers)

    def poll(self, timeout_s: float) -> list[e.Event]:
        events = []
        for worker, number, reply in self._host.poll(timeout_s):
            events += self._translate(worker, number, reply)
        # Fall back to the CPU if the host has a GPU driver that torch can't use, as on a laptop with a CPU build.
        first_device_failed = "device0" in self.problems and "device0" not in self.seen
        if first_device_failed and not self._options.arch and "cpu" not in self._host.workers:
            self._host.add_cpu()
        return events

    def send(self, worker: str, number: int, task: p.Task) -> None:
        self._host.submit(worker, number, task)

    def cancel(self, worker: str, number: int) -> None:
        self._host.cancel(worker, number)

    def release(self, worker: str) -> None:
        self._host.retire(worker)

    def close(self) -> None:
        self._host.close()
