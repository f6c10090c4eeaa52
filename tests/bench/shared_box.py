#!/usr/bin/env python3
"""Has trainers and factorizing clients share a daemon of its own, each as a process and a client.

Halfway through, one trainer is killed with SIGKILL and started again. Once all have left, the
daemon's memory must be back at its baseline. That is taken after a short shared run, because the
daemon keeps the pinned memory and handles that it has needed. Then each client does its work again
with the daemon to itself, which takes up to as long again, and must get the same bits.
The model is GPT-2 small on CUDA, and a tiny one on the CPU. Exits with 1 on any failure.
"""

import hashlib
import multiprocessing
import os
import re
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import torch
from harness import ROOT, daemon_process, make_parser

sys.path.insert(0, str(ROOT / "clients/python/examples"))

import numd.torch
import train_gpt2 as example

MIB = 1 << 20
EXAMPLE_FLAGS = {
    "cuda": ["--size", "small", "--batch", "4", "--context", "1024", "--lr", "1e-4"],
    "cpu": ["--size", "tiny", "--batch", "2", "--context", "32"],
}
# Batches and orders, which between them take each route of the factorization.
MATRICES = {"cuda": [(4096, 16), (256, 128), (8, 1024), (1, 4096)], "cpu": [(64, 16), (2, 200)]}
WARM_UP_ROUNDS = 4  # also every matrix once
PATIENCE_SECONDS = 300  # for a client to start, or to finish a round
POOL_SECONDS = {"cuda": 12, "cpu": 0.2}  # until the daemon has given back its spare memory
SETTLING_SECONDS = 30
SLACK = {"host": 64 * MIB, "device": 64 * MIB}


def digest(arrays):
    hashed = hashlib.sha256()
    for array in arrays:
        hashed.update(array.tobytes())
    return hashed.hexdigest()[:16]


def train(client, index, backend, rounds):
    """A round is a step. Gives the digest of the last weights."""
    settings = example.make_parser().parse_args(
        [*EXAMPLE_FLAGS[backend], "--device", backend, "--steps", "100000"]
    )
    settings.lr *= 1 + index / 8  # so that no two have the same results
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    torch.use_deterministic_algorithms(True)
    torch.set_num_threads(1)
    tokens, model = example.read_tokens(settings), example.make_model(settings)
    place = {"client": client, "name": "run", "resume": True, "transport": "map"}
    optimizer = numd.torch.AdamW(model.named_parameters(), clip_norm=1.0, **place)
    for step in rounds(optimizer.steps):
        example.train_step(model, optimizer, tokens, step, settings)
    weights = digest(param.detach().cpu().numpy() for param in model.parameters())
    optimizer.discard()
    return weights


def factorize(client, index, backend, rounds):
    """A round factors a batch and solves with it. Gives the digest of the batches' results."""
    random = np.random.default_rng(index)
    # Only the lower triangle is read, and a heavy diagonal makes it positive definite.
    problems = [
        random.random((batch, n, n), np.float32) + n * np.eye(n, dtype=np.float32)
        for batch, n in MATRICES[backend]
    ]
    results = {}
    for turn in rounds(0):
        which = turn % len(problems)
        factor = client.cholesky(problems[which], upper=False, store="factor")
        x = client.cholesky_solve(factor, problems[which][..., 0])
        found = digest([client.get(factor), x])
        if results.setdefault(which, found) != found or not np.isfinite(x).all():
            sys.exit(f"{client.name}: round {turn} has other results than round {which}")
    client.delete("factor")
    return digest(np.array(list(results.values())))


def live(work, client, index, backend, done, limit, pipe):
    def rounds(first):
        done.value = first
        while done.value < limit.value:
            yield done.value
            done.value += 1

    pipe.recv()
    pipe.send(work(client, index, backend, rounds))


class Tenant:
    """One client's process. Its counts are shared without a lock, which a kill could leave held."""

    def __init__(self, work, index, url, backend):
        self.work = work
        self.client = numd.Client(url, client=f"{work.__name__}-{index}", token="")
        # CUDA does not survive a fork, which otherwise saves importing torch each time.
        self._context = multiprocessing.get_context("spawn" if backend == "cuda" else "fork")
        self.done, self._limit = (self._context.RawValue("q") for _ in range(2))
        self._arguments = (work, self.client, index, backend, self.done, self._limit)
        self._process = self._pipe = None
        self._understudy = self._prepare()

    def _prepare(self):
        """A process that does its slow imports now, and then waits to be started."""
        ours, theirs = self._context.Pipe()
        process = self._context.Process(target=live, args=(*self._arguments, theirs), daemon=True)
        process.start()
        theirs.close()
        return process, ours

    def start(self, rounds=sys.maxsize):
        self.done.value, self._limit.value = 0, rounds
        self._process, self._pipe = self._understudy
        self._pipe.send("start")
        self._understudy = self._prepare()

    def kill(self):
        if self._process:
            self._process.kill()
            self._process.join()

    def reach(self, rounds):
        self._wait(lambda: self.done.value >= rounds)

    def stop(self):
        self._limit.value = 0

    def result(self):
        self._wait(lambda: self._process.exitcode == 0)
        return self._pipe.recv()

    def _wait(self, ready):
        seen, deadline = None, 0.0
        while not ready():
            if self.done.value != seen:
                seen, deadline = self.done.value, time.monotonic() + PATIENCE_SECONDS
            if self._process.exitcode:
                sys.exit(f"FAILED: {self.client.name} ended with {self._process.exitcode}")
            if time.monotonic() > deadline:
                sys.exit(f"FAILED: {self.client.name} is stuck in round {seen}")
            time.sleep(0.01)


def share(tenants, seconds):
    """Gives each one's result. The time counts from when all are under way."""
    for tenant in tenants:
        tenant.start()
    for tenant in tenants:
        tenant.reach(WARM_UP_ROUNDS)
    if seconds:
        print(f"{len(tenants)} clients are under way, and share it for {seconds:g} s")
        end = time.monotonic() + seconds
        time.sleep(seconds / 2)
        restart(tenants[0])
        time.sleep(max(end - time.monotonic(), 0))
    for tenant in tenants:
        tenant.stop()
    return [tenant.result() for tenant in tenants]


def restart(trainer):
    trainer.kill()
    reached, held = trainer.done.value, trainer.client.optimizer("run").steps
    print(f"killed {trainer.client.name} after step {reached}; numd holds step {held}")
    if held < reached:
        sys.exit("FAILED: a step that was acknowledged has been lost")
    trainer.start()
    trainer.reach(held + 2)


def same_alone(tenant, shared):
    rounds = tenant.done.value
    # A factorizing client has compared every later round with these.
    tenant.start(rounds if tenant.work is train else WARM_UP_ROUNDS)
    alone = tenant.result()
    print(f"{tenant.client.name:<12} {rounds:>7} rounds: {shared} shared, {alone} alone")
    return alone == shared


def memory(pid, backend):
    """The daemon's resident bytes, and those in use on the cards, by anyone."""
    status = Path(f"/proc/{pid}/status").read_text()
    used = {"host": 1024 * int(re.search(r"VmRSS:\s*(\d+)", status)[1])}
    if backend == "cuda":
        query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
        used["device"] = MIB * sum(map(int, subprocess.check_output(query).split()))
    return used


def memory_returns(tenants, measure, baseline):
    deadline = time.monotonic() + SETTLING_SECONDS
    while True:
        now = measure()
        held = sum(tenant.client.info()["memory_used"] for tenant in tenants)
        returned = held == 0 and all(now[kind] <= baseline[kind] + SLACK[kind] for kind in now)
        if returned or time.monotonic() > deadline:
            break
        time.sleep(0.5)
    for kind in now:
        print(f"{kind} memory: {baseline[kind] / MIB:.1f} MiB before, {now[kind] / MIB:.1f} after")
    print(f"charged to the clients: {held} bytes")
    return returned


def read_options():
    parser = make_parser(__doc__)
    parser.add_argument("--trainers", type=int, default=4)
    parser.add_argument("--factorizers", type=int, default=4)
    parser.add_argument("--seconds", type=float, default=180, help="for which they share it")
    options = parser.parse_args()
    if options.trainers < 1 or options.factorizers < 0 or not 0 < options.seconds <= 86400:
        parser.error("it takes at least one trainer, and up to a day")
    return options


def main():
    options = read_options()
    sys.stdout.reconfigure(line_buffering=True)  # or a fork would print it again
    counts = {train: options.trainers, factorize: options.factorizers}
    with daemon_process(options) as (process, url), ExitStack() as cleanup:
        tenants = [
            Tenant(work, index, url, options.backend)
            for work, count in counts.items()
            for index in range(count)
        ]
        for tenant in tenants:
            cleanup.callback(tenant.kill)
        share(tenants, 0)
        time.sleep(POOL_SECONDS[options.backend])
        baseline = memory(process.pid, options.backend)

        results = share(tenants, options.seconds)
        verdicts = [memory_returns(tenants, lambda: memory(process.pid, options.backend), baseline)]
        verdicts += [same_alone(*pair) for pair in zip(tenants, results, strict=True)]
    passed = all(verdicts) and process.returncode == 0
    print("passed" if passed else f"FAILED; numd exited with {process.returncode}")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
