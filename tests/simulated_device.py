"""A device model that exists only by name, for TUNEFLEET_DEVICE. Its work runs on the CPU."""

import os
import time
from pathlib import Path

from tunefleet.workers.devices.cpu import CpuDevice


class Simulated(CpuDevice):
    def __init__(self, index):
        super().__init__(index)
        self.name, self.arch = os.environ["SIMULATED_MODEL"], os.environ["SIMULATED_MODEL"].lower().replace(" ", "_")
        self.id = f"simulated-{os.getppid()}"

    card = "simulated"

    def controls(self):
        return [lambda: work_for(4)]


class SimulatedWithTriton(Simulated):
    """Like a GPU and unlike a CPU, it has Triton's version in its toolchain."""

    foreign_tools = ()


def work_for(ms):
    """A number in the file that SIMULATED_PACE names makes the whole device that many times slower."""
    pace = Path(os.environ.get("SIMULATED_PACE", ""))
    time.sleep(ms / 1e3 * (float(pace.read_text()) if pace.is_file() else 1))
