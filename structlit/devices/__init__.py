"""All that differs between the CPU, CUDA and other accelerators. No other package names a kind of device."""

from structlit.devices.base import Device
from structlit.devices.machine import accelerator_count, accelerator_type, device_for

__all__ = ["Device", "accelerator_count", "accelerator_type", "device_for"]
