"""Where operations put their launches, and get memory and the batch's numbers. This one runs them at once."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cleave.ops.base import Batch
from cleave.ops.device import Buffer, Device, Launch
from cleave.ops.gpu.driver.arguments import BYTES, Kind, Pointer, cdiv, next_power_of_2

Fill = Callable[[Batch], NDArray[np.integer[Any]]]


@dataclass(frozen=True)
class GridRows:
    """The rows that kernels run over. In a graph only the first few are the batch's own, and `live` holds how many."""

    rows: int
    live: Pointer | None = None

    def matches(self, other: "GridRows") -> bool:
        return self.rows == other.rows


def pitch(width: int, kind: Kind) -> int:
    """The numbers from one row to the next, as `prelude.at` has it."""
    return -(-width // 8) * 8 if kind == "bf16" else width


def padded(array: NDArray[np.integer[Any]], rows: int, filler: int) -> NDArray[np.int32]:
    whole = np.full((rows, *array.shape[1:]), filler, np.int32)
    whole[: len(array)] = array
    return whole


class LaunchQueue:
    def __init__(self, device: Device) -> None:
        self.device = device
        self._batch: Batch | None = None
        self._made: dict[Hashable, Any] = {}

    def rows(self, batch: Batch) -> GridRows:
        return GridRows(len(batch.positions))

    def output_rows(self, batch: Batch) -> GridRows:
        return GridRows(len(batch.output_rows))

    def once(self, batch: Batch, key: Hashable, make: Callable[[], Any]) -> Any:
        """For what all layers share."""
        if batch is not self._batch:
            self._batch, self._made = batch, {}
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]

    def numbers(self, batch: Batch, key: Hashable, most: int | None, fill: Fill) -> Pointer:
        """What `fill` makes of each batch, as int32. Only the block tables may be without a `most`."""
        pointer: Pointer = self.once(
            batch, key, lambda: Pointer(self.device.upload(fill(batch).astype(np.int32)), "i32")
        )
        return pointer

    def allocate(self, rows: int, width: int, kind: Kind) -> Pointer:
        return Pointer(self._allocate(rows * pitch(width, kind) * BYTES[kind]), kind)

    def launch(self, launch: Launch) -> None:
        self.device.main.launch(launch)

    def exchange(self, call: Callable[..., None], *buffers: Buffer) -> None:
        """A call among ranks."""
        call(*buffers)

    def each_row(self, kernel: Any, rows: int, width: int, *, whole: bool = False, **arguments: Any) -> None:
        """Launches a kernel that begins with `rows.places`. With `whole`, no row is divided among programs."""
        columns = next_power_of_2(width if whole else min(width, self.device.grain))
        together = max(1, self.device.grain // columns)
        arguments |= {"rows": rows, "WIDTH": width, "ROWS": together, "COLUMNS": columns}
        warps = min(16, max(4, columns // 256))
        self.launch(Launch(kernel, (cdiv(rows, together), cdiv(width, columns)), arguments, warps))

    def _allocate(self, size: int) -> Buffer:
        return self.device.allocate(size)
