"""The engine's thread."""

import subprocess
import sys
from functools import partial
from threading import Event

from cleave.engine.thread import EngineThread


def test_actions_run_in_order_and_stepping_stops_when_nothing_moves():
    log, moves, rested = [], [True, True, False], Event()

    def step():
        log.append("step")
        if len(moves) == 1:
            rested.set()
        return moves.pop(0)

    thread = EngineThread(step)
    for name in "ab":
        thread.post(partial(log.append, name))
    with thread:
        rested.wait()
    assert log == ["a", "b", "step", "step", "step"]


def test_a_crash_ends_the_process():
    program = """
from threading import Event
from cleave.engine.thread import EngineThread
with EngineThread(lambda: 1 / 0) as thread:
    thread.wake()
    Event().wait()
"""
    ended = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=120)
    assert ended.returncode == 1 and "ZeroDivisionError" in ended.stderr


def test_a_step_that_hangs_ends_the_process_and_a_long_rest_does_not():
    program = """
from threading import Event
from cleave.engine.thread import EngineThread
def stuck_in_a_driver():
    Event().wait()
with EngineThread(lambda: False, timeout=0.1) as resting, EngineThread(stuck_in_a_driver, timeout=0.5) as stuck:
    stuck.wake()
    Event().wait()
"""
    ended = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=120)
    assert ended.returncode == 1 and "--step-timeout 0.5" in ended.stderr and "stuck_in_a_driver" in ended.stderr
