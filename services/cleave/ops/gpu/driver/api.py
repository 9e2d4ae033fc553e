"""The CUDA driver's C interface, on one GPU's primary context: the one that tensor libraries use."""

import ctypes
from ctypes import Structure, byref, c_char, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from typing import Any

from cleave.ops.device import DeviceError

NOT_READY = 600
# Attributes of a device.
PROCESSORS, CAPABILITY_MAJOR, CAPABILITY_MINOR, SHARED_LIMIT = 16, 75, 76, 97


class IpcHandle(Structure):
    _fields_ = (("words", c_uint64 * 8),)


class LaunchAttribute(Structure):
    _fields_ = (("id", c_uint64), ("value", c_int * 16))


class LaunchConfig(Structure):
    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("stream", c_void_p),
        ("attributes", ctypes.POINTER(LaunchAttribute)),
        ("attribute_count", c_uint),
    )


class CopySide(Structure):
    _fields_ = (
        ("x", c_size_t),
        ("y", c_size_t),
        ("memory_type", c_int),
        ("host", c_void_p),
        ("address", c_uint64),
        ("array", c_void_p),
        ("pitch", c_size_t),
    )


class Copy2D(Structure):
    _fields_ = (("source", CopySide), ("target", CopySide), ("size", c_size_t), ("rows", c_size_t))


class Driver:
    def __init__(self, index: int) -> None:
        try:
            self._library = ctypes.CDLL("libcuda.so.1")
        except OSError as error:
            raise DeviceError(f"The NVIDIA driver cannot be loaded: {error}") from None
        self._device, self._context = c_int(), c_void_p()
        self._check("cuInit", self._library.cuInit(0))
        self._check("cuDeviceGet", self._library.cuDeviceGet(byref(self._device), index))
        retained = self._library.cuDevicePrimaryCtxRetain(byref(self._context), self._device)
        self._check("cuDevicePrimaryCtxRetain", retained)

    def __call__(self, name: str, *arguments: Any, allowing: int = 0) -> int:
        """Plain integers are passed as C ints. Gives the status, which is 0 or `allowing`."""
        self._library.cuCtxSetCurrent(self._context)  # a property of the calling thread
        status: int = getattr(self._library, name)(*arguments)
        if status != allowing:
            self._check(name, status)
        return status

    def make(self, name: str, *arguments: Any) -> c_void_p:
        """For the calls that give a handle or an address through their first argument."""
        self(name, byref(handle := c_void_p()), *arguments)
        return handle

    def attribute(self, number: int) -> int:
        self("cuDeviceGetAttribute", byref(value := c_int()), number, self._device)
        return value.value

    def device_name(self) -> str:
        self("cuDeviceGetName", name := (c_char * 256)(), len(name), self._device)
        return name.value.decode()

    def version(self) -> int:
        """12030 for CUDA 12.3."""
        self("cuDriverGetVersion", byref(value := c_int()))
        return value.value

    def _check(self, name: str, status: int) -> None:
        if status:
            self._library.cuGetErrorString(status, byref(text := c_char_p()))
            raise DeviceError(f"{name} failed with CUDA error {status}: {(text.value or b'unknown').decode()}")
