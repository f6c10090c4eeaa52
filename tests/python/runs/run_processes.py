"""Trainers as processes, forked from a server that has imported torch and has not started CUDA."""

import multiprocessing
import sys
import traceback
from multiprocessing.connection import wait

PATIENCE_SECONDS = 120

_PRELOADED = ["pytest", "numpy.random", "numd.torch", "torch._dynamo", "torch.distributed.fsdp"]
_context = multiprocessing.get_context("forkserver")


def _main(connection, function, arguments):
    import torch

    torch.set_num_threads(1)
    sys.argv = ["train.py"]
    try:
        outcome = "returned", function(lambda step: connection.send(("step", step)), **arguments)
    except Exception as error:
        outcome = "raised", (type(error), str(error), traceback.format_exc())
    connection.send(outcome)


class Process:
    """Calls `function(report, **arguments)`, which calls `report(step)` as it goes."""

    def __init__(self, function, arguments):
        _context.set_forkserver_preload(_PRELOADED)
        self._connection, theirs = _context.Pipe(duplex=False)
        self._process = _context.Process(target=_main, args=(theirs, function, arguments))
        self._process.start()
        theirs.close()
        self.steps = []
        self.outcome = None

    def _receive(self):
        assert wait([self._connection], PATIENCE_SECONDS), "the trainer hangs"
        try:
            kind, value = self._connection.recv()
        except (EOFError, OSError):
            kind, value = "died", None
        if kind == "step":
            self.steps.append(value)
        else:
            self.outcome = kind, value

    def reach(self, step):
        """Waits until it reports that step or a later one. False means that it has ended."""
        while not self.outcome and not (self.steps and self.steps[-1] >= step):
            self._receive()
        return not self.outcome

    def finish(self):
        self.reach(float("inf"))
        self._process.join(PATIENCE_SECONDS)
        return self.outcome

    def result(self):
        kind, value = self.finish()
        assert kind == "returned", value and value[2]
        return value

    def error(self):
        """The class and the message of what it raised."""
        kind, value = self.finish()
        assert kind == "raised", self.outcome
        return value[:2]

    def kill(self):
        """Whether that ended it, rather than its having ended already."""
        self._process.kill()
        return self.finish()[0] == "died"


class Processes:
    def __init__(self):
        self._started = []

    def start(self, function, **arguments):
        self._started = [each for each in self._started if not each.outcome]
        self._started.append(Process(function, arguments))
        return self._started[-1]

    def kill(self):
        for each in self._started:
            each.kill()
