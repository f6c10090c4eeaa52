#!/usr/bin/env python3
"""Times what a run costs the example's GPT-2 trainer, beside torch's own asynchronous checkpoints.

  throughput  iterations of run.steps() with default checkpoints, from the run's first moment,
              against those of a plain loop before and after it
  checkpoint  the call, and in all how much longer the iterations after it take than without it;
              beside torch.distributed.checkpoint.async_save of the same model with fused AdamW
  rerun       the constructors in a new process, with the checkpoint in the daemon's host memory
  snapshot    the longest wait of the client's requests while a named optimizer is saved
Other flags go to the example. Exits with 1 if the rerun's weights differ.
"""

import multiprocessing
import statistics
import sys
import tempfile
import time
import warnings
from functools import partial
from itertools import count
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from harness import ROOT, make_parser, milliseconds
from snapshots import daemon, longest_wait
from torch.distributed.checkpoint.state_dict import get_state_dict

sys.path.insert(0, str(ROOT / "clients/python/examples"))

import numd.torch
import train_gpt2 as example

EXAMPLE_FLAGS = ["--size", "medium", "--batch", "8", "--context", "1024", "--lr", "1e-4"]
ITERATIONS_AFTER = 3  # The copy to host memory is over well within these.


class Trainer:
    def __init__(self, settings, kind, model=None):
        self.settings, self.tokens = settings, example.read_tokens(settings)
        self.model = model or example.make_model(settings)
        self.optimizer = kind(self.model.parameters())
        self.parts = {"model": self.model, "optimizer": self.optimizer}

    def iterate(self, steps):
        for step in steps:
            example.train_step(self.model, self.optimizer, self.tokens, step, self.settings)

    def time(self, function):
        return milliseconds(function, self.settings.device)[0]

    def digest(self):
        return [param.double().sum().item() for param in self.model.parameters()]


def time_throughput(trainer, seconds):
    """Gives the run, which is finished."""
    trainer.iterate(range(3))
    steps = max(int(seconds * 1000 / trainer.time(partial(trainer.iterate, [0]))), 4)
    plain = partial(trainer.time, partial(trainer.iterate, range(steps // 4)))
    before = plain()
    run = numd.torch.Run("bench", trainer.parts)
    loop = run.steps(steps)
    ours = trainer.time(lambda: trainer.iterate(next(loop) for _ in range(steps))) / steps
    theirs = (before + plain()) / (steps // 4 * 2)
    print(
        f"throughput  {ours:.2f} ms an iteration over {steps}, against {theirs:.2f}: "
        f"{ours / theirs - 1:+.2%}"
    )
    loop.close()
    return run


def time_checkpoints(trainer, save, settle, repeats):
    """Gives the medians of the call and of its whole cost. The first is not counted."""
    calls, costs = [], []
    iterate = partial(trainer.iterate, range(ITERATIONS_AFTER))
    for _ in range(repeats + 1):
        plain = trainer.time(iterate)
        call, pending = milliseconds(save, trainer.settings.device)
        calls.append(call)
        costs.append(call + trainer.time(iterate) - plain)
        settle(pending)
    return f"call {statistics.median(calls[1:]):.1f} ms, in all {statistics.median(costs[1:]):.1f}"


def time_async_save(settings, folder, repeats):
    trainer = Trainer(settings, partial(torch.optim.AdamW, fused=True))
    trainer.iterate(range(3))
    # With this writer, torch keeps its pinned memory from one save to the next, as numd does.
    writer = dcp.FileSystemWriter(
        folder, cache_staged_state_dict=settings.device == "cuda", sync_files=False
    )

    def save():
        model, optimizer = get_state_dict(trainer.model, trainer.optimizer)
        return dcp.async_save({"model": model, "optimizer": optimizer}, storage_writer=writer)

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # It warns that there is only one rank.
        return time_checkpoints(trainer, save, lambda pending: pending.result(), repeats)


def rerun(settings, client, start, results):
    model = example.make_model(settings)
    start.wait()
    began = time.perf_counter()
    trainer = Trainer(settings, partial(numd.torch.AdamW, client=client), model)
    made = time.perf_counter() - began
    resumed = trainer.time(lambda: numd.torch.Run("bench", trainer.parts, resume=True)) / 1000
    results.put((made, resumed, trainer.digest()))


def measure(options, settings, client, folder):
    """Returns whether the rerun has the weights."""
    processes = multiprocessing.get_context("spawn")
    start, results = processes.Event(), processes.Queue()
    later = processes.Process(target=rerun, args=(settings, client, start, results), daemon=True)
    later.start()

    trainer = Trainer(settings, partial(numd.torch.AdamW, client=client))
    run = time_throughput(trainer, options.seconds)
    steps = count(run.step + 1)
    save = partial(lambda run: run.checkpoint(next(steps)), run)
    print(f"checkpoint  {time_checkpoints(trainer, save, lambda _: None, options.repeats)}")
    save()
    digest, model = trainer.digest(), trainer.model
    del trainer, run, save

    start.set()
    made, resumed, found = results.get(timeout=600)
    later.join()
    print(f"rerun       Run {resumed:.2f} s, after the optimizer's {made:.2f} s")

    trainer = Trainer(settings, partial(numd.torch.AdamW, client=client, name="named"), model)
    trainer.iterate(range(2))
    print(f"snapshot    {client.snapshot()['bytes'] / 1e9:.2f} GB", end="")
    print(f", longest wait {longest_wait(client) * 1000:.0f} ms")
    trainer.optimizer.discard()
    del trainer, model
    print(f"async_save  {time_async_save(settings, folder / 'dcp', options.repeats // 3)}")
    return found == digest


def main():
    parser = make_parser(__doc__)
    parser.add_argument("--folder", default=".", help="on the disk to be used")
    parser.add_argument("--seconds", type=float, default=30, help="for the throughput")
    parser.add_argument("--repeats", type=int, default=9, help="of a checkpoint")
    options, rest = parser.parse_known_args()
    settings = example.make_parser().parse_args(
        [*EXAMPLE_FLAGS, "--device", options.backend, *rest]
    )
    with (
        tempfile.TemporaryDirectory(dir=options.folder) as folder,
        daemon(options, Path(folder) / "state") as (client, _),
    ):
        print(client.info()["device"])
        if not measure(options, settings, client, Path(folder)):
            sys.exit("the rerun's weights differ")


if __name__ == "__main__":
    main()
