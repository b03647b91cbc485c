"""The devices that a worker can open: what identifies each, and the few operations that timing needs of it."""

import importlib
import importlib.util
import os

from tunefleet.errors import Unavailable
from tunefleet.workers.devices.base import Device
from tunefleet.workers.devices.cpu import CpuDevice
from tunefleet.workers.host_info import DEVICE_VARIABLE


def open_device(index: int) -> Device:
    """Opens this host's accelerator of that index, or its CPU for a negative one. Call it only once in a process."""
    if index < 0:
        return CpuDevice(index)
    if custom := os.environ.get(DEVICE_VARIABLE):
        module, _, name = custom.partition(":")
        try:
            device_class = getattr(importlib.import_module(module), name)
        except (ImportError, AttributeError) as error:
            raise Unavailable(f"{DEVICE_VARIABLE}={custom} must be module:Class: {error}") from None
        device: Device = device_class(index)
        return device
    if importlib.util.find_spec("torch_npu") is not None:
        from tunefleet.workers.devices.npu import NpuDevice

        return NpuDevice(index)
    from tunefleet.workers.devices.cuda import CudaDevice

    return CudaDevice(index)
