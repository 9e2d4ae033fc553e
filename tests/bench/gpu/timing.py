"""Times work on a GPU as replays of a CUDA graph, so that no launch from Python counts."""

import statistics
import time
from functools import partial

from cleave.ops.gpu.queue import LaunchQueue

_ROUNDS, _ROUND_SECONDS = 7, 0.03


class Noted(LaunchQueue):
    """Keeps the launches, to be timed."""

    def __init__(self, device):
        super().__init__(device)
        self.launches = []

    def launch(self, launch):
        self.launches.append(launch)


def of_launches(device, launches):
    return device.main.graph(launches), lambda: device.main.mark().wait()


def of_torch(call):
    import torch

    call()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        call()
    return graph.replay, torch.cuda.synchronize


def _seconds(replay, wait, times):
    began = time.perf_counter()
    for _ in range(times):
        replay()
    wait()
    return (time.perf_counter() - began) / times


def in_turns(*contenders):
    """Each one's median seconds. They take turns, since a busy GPU heats up and slows its clock."""
    timers = [partial(_seconds, *each, max(2, int(_ROUND_SECONDS / _seconds(*each, 3)))) for each in contenders]
    return [
        statistics.median(each) for each in zip(*([timer() for timer in timers] for _ in range(_ROUNDS)), strict=True)
    ]


def bandwidths(device):
    """Bytes a second: from the memory's clock and width, and those that a large copy reads and writes."""
    kilohertz, bits = device._driver.attribute(36), device._driver.attribute(37)
    source, target = device.allocate(2 << 30), device.allocate(2 << 30)
    (copy,) = in_turns((lambda: device.main.copy(target, source), lambda: device.main.mark().wait()))
    return 2 * 1000 * kilohertz * bits / 8, 2 * source.size / copy
