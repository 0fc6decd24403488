"""The host's side of a device: a session that runs wherever a command reaches."""

from equiv.devices.connection import Device, DeviceFacts
from equiv.devices.session import DeviceSession

__all__ = ["Device", "DeviceFacts", "DeviceSession"]
