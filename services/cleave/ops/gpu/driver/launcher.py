"""Loads compiled kernels and calls them by Triton's convention, without Triton's own launcher, which needs torch."""

import ctypes
import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from ctypes import addressof, byref, c_float, c_int32, c_int64, c_uint32, c_uint64, c_void_p
from typing import Any

from cleave.ops.device import Launch
from cleave.ops.gpu.driver import api as cuda
from cleave.ops.gpu.driver.arguments import BYTES, Pointer, Tiles
from cleave.ops.gpu.driver.compiler import CONSTANT, Binary, Variant, compile_variant, variant_of

_NUMBERS = {"i32": c_int32, "i64": c_int64, "fp32": c_float}
_MAX_DYNAMIC_SHARED_BYTES = 8  # an attribute of a function
_START_EARLY = cuda.LaunchAttribute(6, (1,))  # while the kernel before it ends; see `prelude.begin`
_MAP_TYPES = {1: 0, 2: 1, 4: 2}  # unsigned integers, by their bytes: a copy does not care what they mean
_PROMOTE_128_BYTES = 2


class KernelLauncher:
    def __init__(self, driver: cuda.Driver, capability: int) -> None:
        self._driver = driver
        self._capability = capability
        self._shared_limit = driver.attribute(cuda.SHARED_LIMIT)
        self._overlaps = capability >= 90 and driver.version() >= 12030  # before 12.3, not inside a graph
        self._loaded: dict[Variant, tuple[c_void_p, Binary]] = {}

    def prepare(self, variants: Iterable[Variant]) -> None:
        missing = list(set(variants) - self._loaded.keys())
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as threads:
            binaries = threads.map(lambda each: compile_variant(each, self._capability, self._shared_limit), missing)
            for variant, binary in zip(missing, binaries, strict=True):
                module = self._driver.make("cuModuleLoadData", binary.code)
                function = self._driver.make("cuModuleGetFunction", module, binary.name.encode())
                self._driver("cuFuncSetAttribute", function, _MAX_DYNAMIC_SHARED_BYTES, binary.shared_bytes)
                self._loaded[variant] = function, binary

    def launch(self, launch: Launch, stream: c_void_p) -> None:
        if 0 in launch.grid:
            return
        variant = variant_of(launch)
        if variant not in self._loaded:
            self.prepare([variant])
        function, binary = self._loaded[variant]
        values: list[Any] = []
        maps = iter(binary.tensor_maps)
        for name, kind, _ in variant.parameters:
            if kind == CONSTANT:
                continue
            value = launch.arguments[name]
            if isinstance(value, Pointer):
                values.append(c_uint64(value.buffer.address))
            elif isinstance(value, Tiles):
                values += self._describe(value, next(maps))
            else:
                values.append(_NUMBERS[kind](value))
        values += c_uint64(), c_uint64()  # scratch memory for kernels and for profiles, which none of ours use
        grid, early = (*launch.grid, 1, 1)[:3], ctypes.pointer(_START_EARLY)
        config = cuda.LaunchConfig(grid, (binary.threads, 1, 1), binary.shared_bytes, stream, early, self._overlaps)
        addresses = (c_void_p * len(values))(*map(addressof, values))
        self._driver("cuLaunchKernelEx", byref(config), function, addresses, None)

    def _describe(self, tiles: Tiles, facts: dict[str, Any]) -> list[Any]:
        room, size = ctypes.create_string_buffer(256), BYTES[tiles.pointer.kind]
        tensor_map = (ctypes.c_char * 128).from_buffer(room, -addressof(room) % 128)
        address = c_uint64(tiles.pointer.buffer.address)
        shape, box = (c_uint64 * 2)(*tiles.shape[::-1]), (c_uint32 * 2)(*facts["block_size"][::-1])
        layout = shape, byref(c_uint64(tiles.pitch * size)), box, (c_uint32 * 2)(1, 1), 0, facts["swizzle"]
        self._driver("cuTensorMapEncodeTiled", tensor_map, _MAP_TYPES[size], 2, address, *layout, _PROMOTE_128_BYTES, 0)
        return [tensor_map, *map(c_int32, tiles.shape), c_int64(tiles.pitch), c_int64(1)]
