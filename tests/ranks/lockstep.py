"""A group whose ranks all run the same function, with no engine around it. The test's own process is rank 0."""

import importlib
import json
import sys
from contextlib import ExitStack
from itertools import count
from pathlib import Path
from subprocess import PIPE, Popen

from cleave.ops.group_paddle import PaddleGroup
from cleave.ops.rendezvous import Rendezvous

_NUMBERS = count(1)


class Lockstep:
    def __init__(self, size):
        self._size = size

    def __enter__(self):
        size, number = self._size, next(_NUMBERS)
        with ExitStack() as held:
            port = held.enter_context(Rendezvous(size)).port
            self._others = []
            for rank in range(1, size):
                command = [sys.executable, "-Wignore", "-m", __name__, *map(str, (rank, size, port, number))]
                other = held.enter_context(Popen(command, stdin=PIPE, text=True, cwd=Path(__file__).parents[2]))
                held.callback(other.kill)
                self._others.append(other)
            self._group = PaddleGroup(0, size, port, number, None)
            self._held = held.pop_all()
        return self

    def __exit__(self, *_):
        self._held.close()

    def run(self, function, *arguments, **keywords):
        """Rank 0's result of function(*arguments, group=group, **keywords)."""
        call = json.dumps([function.__module__, function.__name__, arguments, keywords], default=str)
        for other in self._others:
            print(call, file=other.stdin, flush=True)
        return function(*arguments, group=self._group, **keywords)


if __name__ == "__main__":
    group = PaddleGroup(*map(int, sys.argv[1:]), None)
    for line in sys.stdin:
        module, name, arguments, keywords = json.loads(line)
        getattr(importlib.import_module(module), name)(*arguments, group=group, **keywords)
