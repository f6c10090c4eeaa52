"""Runs a training script's `main` in new processes, which are cheap enough to kill by the dozen.

As a program, this imports the script once, and forks its ranks for each line of standard input.
"""

import importlib
import json
import os
import random
import signal
import socket
import subprocess
import sys
import traceback
from pathlib import Path

import torch

KILLED = -signal.SIGKILL
MOST_LIVES = 40
PATIENCE_SECONDS = 60


class Fate:
    """Kills the process at a random moment soon after its first checkpoint, if it has a seed.

    So a series of lives resumes from nearly every step. Scripts call it wherever they can.
    """

    def __init__(self, seed):
        self.steps = set()  # those that this life has begun
        self._moments_left = None if seed is None else random.Random(seed).randrange(4)

    def begin_step(self, step):
        self.steps.add(step)
        self()

    def __call__(self, *_):
        if self._moments_left is not None and len(self.steps) > 1:
            self._moments_left -= 1
            if self._moments_left < 0:
                self.strike()

    def strike(self):
        if self._moments_left is not None and self.steps:
            os.kill(os.getpid(), signal.SIGKILL)


class Launcher:
    def __init__(self, script):
        # The usual check for a GPU starts CUDA, which does not survive a fork.
        variables = {"PYTORCH_NVML_BASED_CUDA_CHECK": "1", "OMP_NUM_THREADS": "1"}
        variables |= {"GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1"}
        self._server = subprocess.Popen(
            [sys.executable, __file__, script],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | variables,
        )

    def close(self):
        self._server.communicate()

    def live(self, clients, folder, seed=None, **settings):
        """One life, with a rank for each client. Gives their results, or None if one was killed.

        With a seed, one of the ranks meets its Fate.
        """
        folder.mkdir(exist_ok=True)
        with socket.create_server(("127.0.0.1", 0)) as placeholder:
            team = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": placeholder.getsockname()[1]}
        ranks = []
        for rank, client in enumerate(clients):
            variables = {"NUMD_URL": client.url, "NUMD_CLIENT": client.name}
            if len(clients) > 1:
                variables |= team | {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": len(clients)}
            is_victim = seed is not None and seed % len(clients) == rank
            ranks.append([variables, seed if is_victim else None])
        print(json.dumps([ranks, str(folder), settings]), file=self._server.stdin, flush=True)
        statuses = json.loads(self._server.stdout.readline())
        if KILLED in statuses:
            return None
        if any(statuses):
            raise ScriptFailed("\n".join(log.read_text() for log in sorted(folder.glob("*.log"))))
        return [torch.load(folder / f"{rank}.pt") for rank in range(len(clients))]

    def live_until_done(self, clients, folder, after_kill, **settings):
        """The results of the life that reached the end, and how many were killed before it."""
        for seed in range(MOST_LIVES):
            if results := self.live(clients, folder, seed, **settings):
                return results, seed
            after_kill(seed)
        raise AssertionError(f"{MOST_LIVES} lives did not finish the run")


class ScriptFailed(Exception):
    """Its message is all that the ranks printed."""


def assert_same(results, expected):
    """Bit for bit, and a NaN fails."""
    for ours, theirs in zip(results, expected, strict=True):
        torch.testing.assert_close(ours["tensors"], theirs["tensors"], rtol=0, atol=0)
        assert ours["facts"] == theirs["facts"]


def run_rank(main, rank, variables, seed, folder, settings):
    """Never returns."""
    try:
        signal.alarm(PATIENCE_SECONDS)
        log = os.open(folder / f"{rank}.log", os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
        os.dup2(log, 1)
        os.dup2(log, 2)
        os.chdir(folder)
        os.environ.update({name: str(value) for name, value in variables.items()})
        fate = Fate(seed)
        tensors, facts = main(fate, **settings)
        tensors = {key: tensor.detach().cpu().clone() for key, tensor in tensors.items()}
        torch.save({"tensors": tensors, "facts": facts, "steps": sorted(fate.steps)}, f"{rank}.pt")
        os._exit(0)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def serve(script):
    replies, sys.stdout = sys.stdout, sys.stderr
    sys.modules["bitsandbytes"] = None  # peft would import it, and that starts CUDA.
    main = importlib.import_module(script).main
    for line in sys.stdin:
        ranks, folder, settings = json.loads(line)
        children = [
            os.fork() or run_rank(main, rank, variables, seed, Path(folder), settings)
            for rank, (variables, seed) in enumerate(ranks)
        ]
        statuses = [os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in children]
        print(json.dumps(statuses), file=replies, flush=True)


if __name__ == "__main__":
    serve(sys.argv[1])
