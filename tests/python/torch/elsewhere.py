"""Runs a generator in another process, one `yield` at a time."""

import multiprocessing
import os
import signal
import traceback

import pytest
import torch
from daemons import PATIENCE_SECONDS


class Elsewhere:
    """`next` lets script(*arguments) run on, and gives what it yields."""

    def __init__(self, script, *arguments):
        # They fork from one process that has imported torch, which takes longer than all the rest.
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["torch", "torch._dynamo"])
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, script, arguments))
        self._process.start()
        self.pid = self._process.pid
        theirs.close()

    def __next__(self):
        self.release()
        return self.result()

    def release(self):
        self._pipe.send(None)

    def result(self):
        assert self._pipe.poll(PATIENCE_SECONDS), "the other process is stuck"
        failure, value = self._pipe.recv()
        if failure:
            pytest.fail(failure)
        return value

    def suspend(self):
        os.kill(self.pid, signal.SIGSTOP)

    def wake(self):
        os.kill(self.pid, signal.SIGCONT)

    def kill(self):
        self._process.kill()
        self._process.join()
        self._pipe.close()


def _serve(pipe, script, arguments):
    torch.set_num_threads(1)
    running = script(*arguments)
    while True:
        pipe.recv()
        try:
            pipe.send((None, next(running, None)))
        except BaseException:
            pipe.send((traceback.format_exc(), None))
