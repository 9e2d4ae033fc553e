"""The shapes that the CPU's and the GPU's kernels rely on. Tensors, row counts and weights are a backend's own."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from numpy.typing import NDArray

from cleave.ops.base import Attention, Batch, KVLayout, Routing


def require(condition: object, message: str) -> None:
    """Kernels check nothing, and a stray address ends the whole process."""
    if not condition:
        raise ValueError(message)


def check_rows(x: Any, count: Any, width: int) -> None:
    require(x.width == width, f"Rows of {x.width} numbers were given where {width} are needed.")
    require(x.count.matches(count), "The numbers of rows differ.")


def check_shape(x: Any, *shape: int) -> None:
    require(x.shape == shape, f"The shape {list(x.shape)} was given where {list(shape)} is needed.")


def elementwise_width(x: Any, y: Any, halves: bool) -> int:
    """Of the result."""
    require(not halves or (y is None and x.width % 2 == 0), f"Rows of {x.width} numbers are not both operands.")
    if y is not None:
        check_rows(y, x.count, x.width)
    return int(x.width // 2 if halves else x.width)


def check_attention(qkv: Any, count: Any, attention: Attention, layout: KVLayout, layer: int) -> None:
    heads, kv_heads, size = attention.heads, attention.kv_heads, attention.head_size
    require(heads % kv_heads == 0, f"{heads} heads cannot share {kv_heads} KV heads.")
    require((layout.kv_heads, layout.head_size) == (kv_heads, size), "The KV cache has other heads.")
    require(0 <= layer < layout.layers, f"The KV cache has no layer {layer}.")
    if (rotary := attention.rotary) and rotary.axes is not None:
        require(len(rotary.axes) == len(rotary.frequencies) and set(rotary.axes) <= {0, 1, 2}, "A pair has no axis.")
    check_rows(qkv, count, (heads + 2 * kv_heads) * size)


def check_experts(x: Any, router_logits: Any, routing: Routing, gate_up: Any, down: Any) -> None:
    experts = router_logits.width
    check_rows(router_logits, x.count, experts)
    check_rows(x, x.count, gate_up.inputs)
    require(gate_up.count == down.count == len(routing.held or range(experts)), "The router has other experts.")
    require(0 < routing.top_k <= experts, f"Cannot choose {routing.top_k} of {experts} experts.")


def adapter_tiles(batch: Batch, slots: Mapping[int, Any], height: int) -> Iterator[tuple[int, int, Any]]:
    """The rows that have adapters, in tiles of at most `height`: each one's first row, its rows, and its adapter."""
    done = 0
    for start, stop, slot in () if batch.adapters is None else batch.adapters.tolist():
        require(done <= start <= stop <= len(batch.positions), "The adapters' rows do not fit the batch.")
        require(slot in slots, f"No adapter is in slot {slot}.")
        yield from ((first, min(height, stop - first), slots[slot]) for first in range(start, stop, height))
        done = stop


def read_alike(count: int, read: Callable[[int], NDArray[Any]]) -> Iterator[NDArray[Any]]:
    """A stack's matrices, one at a time."""
    for index in range(count):
        matrix = read(index)
        if index == 0:
            shape = matrix.shape
        require(matrix.shape == shape, f"Expert {index} has the shape {matrix.shape}, and expert 0 has {shape}.")
        yield matrix
