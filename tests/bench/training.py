#!/usr/bin/env python3
"""Trains the example's GPT-2 with torch's fused AdamW in process, and through mapped buffers.

Both start from one seed and take turns, a step each, so that they meet the same clocks. An
iteration is the batch, forward and backward under bf16 autocast, the step, zero_grad and reading
the loss. Neither side clips. Then the example is killed with SIGKILL and run again.
Other flags go to the example. Exits with 1 if the losses part or the rerun does not carry on.
"""

import os
import statistics
import subprocess
import sys
from functools import partial

import torch
from optimizer_step import ROOT, daemon, make_parser, milliseconds

sys.path.insert(0, str(ROOT / "clients/python/examples"))

import numd.torch
import train_gpt2 as example

EXAMPLE_FLAGS = ["--size", "small", "--batch", "8", "--context", "1024", "--lr", "1e-4"]
WARM_UP_STEPS = 3
WORST_LOSS_GAP = 0.02  # relative, on average; bf16 and atomic sums make any two runs drift apart
KILL_AT_STEP = 12


def compare(client, settings):
    """Returns whether numd's loss follows torch's."""
    tokens = example.read_tokens(settings)
    kinds = [
        partial(torch.optim.AdamW, fused=True),
        partial(numd.torch.AdamW, client=client, transport="map"),
    ]
    models = [example.make_model(settings) for _ in kinds]
    optimizers = [
        kind(model.parameters(), betas=(0.9, 0.95))
        for kind, model in zip(kinds, models, strict=True)
    ]
    times, gaps = [], []
    print(f"{'step':>5}{'torch':>9}{'numd':>9}")
    for step in range(settings.steps):
        (their_time, theirs), (our_time, ours) = (
            milliseconds(
                partial(example.train_step, *side, tokens, step, settings), settings.device
            )
            for side in zip(models, optimizers, strict=True)
        )
        times.append((their_time, our_time))
        gaps.append(abs(ours - theirs) / theirs)
        if step == 0 or (step + 1) % max(1, settings.steps // 10) == 0:
            print(f"{step + 1:5}{theirs:9.4f}{ours:9.4f}")
    optimizers[1].discard()

    theirs, ours = map(statistics.median, zip(*times[WARM_UP_STEPS:], strict=True))
    print(f"losses differ by {statistics.mean(gaps):.3%} on average, and at most {max(gaps):.3%}")
    print(f"median iteration: torch {theirs:.2f} ms, numd {ours:.2f} ms, ratio {ours / theirs:.3f}")
    return statistics.mean(gaps) < WORST_LOSS_GAP


def run_and_kill(client, flags, steps):
    """Kills the example once it has printed that many steps. Returns the numbers that it gave."""
    command = [sys.executable, "-u", example.__file__, *flags, "--url", client.url]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "NUMD_CLIENT": client.name}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as process:
        lines = [process.stdout.readline() for _ in range(1 + steps)]
        process.kill()
        lines += process.stdout.readlines()
    if not lines[steps]:
        sys.exit("the example ended early")
    print(f"  {lines[0]}  {lines[1]}  ...\n  {lines[-1]}  killed")
    return [int(line.split()[1]) for line in lines[1:]]


def carries_on(client, flags, steps):
    flags = [*flags, "--every", "1"]
    first = run_and_kill(client, flags, min(KILL_AT_STEP, steps // 3))
    second = run_and_kill(client, flags, 2)
    return second[0] - first[-1] in (0, 1)  # The kill may fall before the last step's checkpoint.


def main():
    parser = make_parser(__doc__)
    parser.add_argument("--no-kill", action="store_true", help="leave out the kill and the rerun")
    options, given = parser.parse_known_args()
    flags = [*EXAMPLE_FLAGS, "--device", options.backend, *given]
    settings = example.make_parser().parse_args(flags)
    with daemon(options) as client:
        if not compare(client, settings):
            sys.exit("numd's loss does not follow torch's")
        if not options.no_kill and not carries_on(client, flags, settings.steps):
            sys.exit("the rerun did not carry on from its last checkpoint")


if __name__ == "__main__":
    main()
