"""A device model that exists only by name, for TUNEFLEET_DEVICE. Its work runs on the CPU."""

import os

from tunefleet.workers.devices.cpu import CpuDevice


class Simulated(CpuDevice):
    def __init__(self, index):
        super().__init__(index)
        self.name, self.arch = os.environ["SIMULATED_MODEL"], os.environ["SIMULATED_MODEL"].lower().replace(" ", "_")
        self.id = f"simulated-{os.getppid()}"
