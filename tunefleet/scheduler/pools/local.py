"""Workers as processes of this host."""

from __future__ import annotations

from tunefleet.scheduler.options import Options
from tunefleet.scheduler.pools.base import Pool
from tunefleet.scheduler.state import events as e
from tunefleet.workers import host_info
from tunefleet.workers import protocol as p
from tunefleet.workers.supervision.host import Host


class LocalPool(Pool):
    def __init__(self, setup: p.Setup, options: Options) -> None:
        super().__init__(options)
        accelerators = self._wants_accelerators and host_info.may_have_accelerator()
        cpu = self._wants_cpu or not (accelerators or options.arch)
        compilers = max(1, host_info.usable_cores() - 1) if options.compile_workers is None else options.compile_workers
        # With --arch, the devices that match may be any of them.
        limit = None if options.arch else options.max_devices
        self._host = Host(setup, limit if accelerators else 0, cpu, compilers)

    @property
    def settled(self) -> bool:
        return all(worker in self.seen or worker in self.problems for worker in self._host.workers)

    def poll(self, timeout_s: float) -> list[e.Event]:
        events = [event for reply in self._host.poll(timeout_s) for event in self._translate(*reply)]
        # The host has a driver's files but torch can't use the device, as on a laptop with a CPU build.
        unusable = "device0" in self.problems and "device0" not in self.seen
        if unusable and not self._options.arch and "cpu" not in self._host.workers:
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
