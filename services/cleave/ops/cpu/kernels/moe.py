"""MoE routing and combine. `matmul` runs the experts between them."""

from cleave.ops.cpu.instructions import LANES, MoeCombine, MoeRoute, MoeSort
from cleave.ops.cpu.kernels.attention import exponentiate
from cleave.ops.cpu.kernels.language import Pointer, address, fma, kernel, load, reader, splat, store
from cleave.ops.cpu.kernels.rows import copy, read_batch, rows_of

read_route, read_sort, read_combine = reader(MoeRoute), reader(MoeSort), reader(MoeCombine)


@kernel
def route(words: Pointer, item: int, scratch: Pointer) -> None:
    op = read_route(words)
    for row in rows_of(item, op.rows[0]):
        chosen, weights = op.chosen + row * op.top_k, op.weights + row * op.top_k
        if address(op.serves) and op.serves[read_batch(op.batch).token_ids[row]] == 0:
            for rank in range(op.top_k):
                chosen[rank] = -1
            continue
        copy(op.logits + row * op.experts, scratch, op.experts)
        _, whole = exponentiate(scratch, op.experts, op.experts)
        chosen_sum = 0.0
        for rank in range(op.top_k):
            best, best_score = -1, 0.0
            for expert in range(op.experts):
                score = scratch[expert] / whole + (op.bias[expert] if address(op.bias) else 0.0)
                if scratch[expert] != -1 and (best < 0 or score > best_score):
                    best, best_score = expert, score
            chosen[rank], weights[rank] = best, scratch[best] / whole
            chosen_sum += weights[rank]
            scratch[best] = -1  # taken
        if op.normalize and chosen_sum > 0:
            for rank in range(op.top_k):
                weights[rank] /= chosen_sum


@kernel
def plan_sort(words: Pointer, threads: int) -> int:
    return 1


@kernel
def sort(words: Pointer, item: int, scratch: Pointer) -> None:
    op = read_sort(words)
    choices = op.rows[0] * op.top_k
    for expert in range(op.experts):
        op.ends[expert] = 0
    for choice in range(choices):
        if op.chosen[choice] >= 0:
            op.ends[op.chosen[choice]] += 1
    start = 0
    for expert in range(op.experts):
        op.ends[expert], start = start, start + op.ends[expert]
    for choice in range(choices):
        expert = op.chosen[choice]
        if expert >= 0:
            slot = op.ends[expert]
            op.ends[expert], op.chosen[choice], op.sources[slot] = slot + 1, slot, choice // op.top_k


@kernel
def combine(words: Pointer, item: int, scratch: Pointer) -> None:
    op = read_combine(words)
    for row in rows_of(item, op.rows[0]):
        for index in range(0, op.width, LANES):
            sums = splat(0)
            for choice in range(row * op.top_k, (row + 1) * op.top_k):
                if op.slots[choice] >= 0:
                    sums = fma(load(op.x + op.slots[choice] * op.width + index), op.weights[choice], sums)
            store(op.y + row * op.width + index, sums, op.width - index)
