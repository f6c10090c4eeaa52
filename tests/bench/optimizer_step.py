#!/usr/bin/env python3
"""Times AdamW steps in numd, with the HTTP call, beside torch's fused AdamW on the same shapes.

Columns are median milliseconds of wall time, from an idle device to an idle device:
  torch    torch.optim.AdamW(fused=True), whose state has the parameters' dtype
  daemon   the part of a request that numd reports in Server-Timing
  request  one step request on resident gradients
  mapped   numd.torch's step, with the gradients in mapped memory
  copied   the same with gradients elsewhere, as after zero_grad()
The ratio is request to torch. On the CPU, where memory bandwidth drifts with the host's load, a
last line has the two take turns. Exits with 1 if numd's weights do not follow torch's.
"""

import json
import re
import statistics
import sys
import time
import urllib.request
from functools import partial

import torch
from harness import ROOT, daemon, make_parser, milliseconds, numd, transformer_shapes  # noqa: F401

WARM_UP_STEPS = 3
RATE = 1e-3
TIMED_COLUMNS = ("torch", "daemon", "request", "mapped", "copied", "ratio")
# Idle threads of either side spin for a while, and would take cores from the other.
SETTLE_SECONDS = 0.1


def gpt2_shapes(layers, width):
    return [(50257, width), (1024, width), *transformer_shapes(layers, width), (width,), (width,)]


SHAPES = {"medium": gpt2_shapes(24, 1024), "distilgpt2": gpt2_shapes(6, 768), "268M": [(1 << 28,)]}
CASES = {
    "cuda": [
        ("medium", torch.float32, "fp32"),
        ("medium", torch.bfloat16, "fp32"),
        ("medium", torch.float32, "blockwise8"),
        ("268M", torch.float32, "blockwise8"),
    ],
    "cpu": [("distilgpt2", torch.float32, "fp32")],
}


def median_of(step, options):
    time.sleep(SETTLE_SECONDS)
    times = [milliseconds(step, options.backend)[0] for _ in range(WARM_UP_STEPS + options.runs)]
    return statistics.median(times[WARM_UP_STEPS:])


def make_params(shapes, dtype, device):
    torch.manual_seed(0)
    params = [torch.zeros(shape, dtype=dtype, device=device) for shape in shapes]
    for param in params:
        param.grad = torch.randn_like(param)
    return params


def time_in_daemon(client, check):
    body = json.dumps({"check": check}).encode()
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"{client.url}/v1/optimizers/bench/step", body) as reply:
        return float(re.search(r"device;dur=([\d.]+)", reply.headers["Server-Timing"])[1])


def time_numd(client, params, state, check, options):
    """Returns the four times, and the bytes of state. It takes as many steps as torch does."""
    settings = dict(client=client, name="bench", transport="map", state=state, check=check)
    optimizer = numd.torch.AdamW(params, RATE, **settings)
    copied = median_of(optimizer.step, options)

    grads = [param.grad for param in params]
    optimizer.zero_grad(set_to_none=False)
    torch._foreach_copy_([param.grad for param in params], grads)
    mapped = median_of(optimizer.step, options)

    remote = client.optimizer("bench")
    request = median_of(lambda: remote.step(check=check), options)
    inside = statistics.median(
        time_in_daemon(client, check) for _ in range(WARM_UP_STEPS + options.runs)
    )
    state_bytes = remote.describe()["state_bytes"]
    optimizer.discard()
    return (inside, request, mapped, copied), state_bytes


def run_case(client, name, dtype, state, options):
    """Prints a line with check off and one with it on. Returns whether the weights were right."""
    theirs = make_params(SHAPES[name], dtype, options.backend)
    fused = torch.optim.AdamW(theirs, RATE, fused=True)
    peer = statistics.median(median_of(fused.step, options) for _ in range(4))
    count = sum(param.numel() for param in theirs)
    right = True
    for check in (False, True):
        ours = make_params(SHAPES[name], dtype, options.backend)
        times, state_bytes = time_numd(client, ours, state, check, options)
        error = sum(
            (a - b).abs().sum(dtype=torch.float64) for a, b in zip(ours, theirs, strict=True)
        )
        error /= sum(param.abs().sum(dtype=torch.float64) for param in theirs)
        right &= bool(error < (1e-4 if (dtype, state) == (torch.float32, "fp32") else 0.2))
        print(
            f"{name:11}{str(dtype)[6:]:9}{state:11}{'on' if check else 'off':6}"
            + "".join(f"{each:9.2f}" for each in (peer, *times, times[1] / peer))
            + f"{state_bytes / count:13.3f}{error:12.1e}"
        )
    return right


def take_turns(client, name, options):
    """Prints numd.torch's mapped step beside torch's, alternating so that both meet one load."""
    theirs, ours = (make_params(SHAPES[name], torch.float32, "cpu") for _ in range(2))
    optimizer = numd.torch.AdamW(ours, RATE, client=client, name="bench", transport="map")
    optimizer.zero_grad(set_to_none=False)
    torch._foreach_copy_([param.grad for param in ours], [param.grad for param in theirs])

    def step(check):
        optimizer.check = check
        optimizer.step()

    steps = [
        torch.optim.AdamW(theirs, RATE, fused=True).step,
        partial(step, False),
        partial(step, True),
    ]
    rounds = []
    for _ in range(WARM_UP_STEPS + options.runs):
        rounds.append([])
        for each in steps:
            time.sleep(SETTLE_SECONDS)
            rounds[-1].append(milliseconds(each, "cpu")[0])
    optimizer.discard()
    peer, off, on = map(statistics.median, zip(*rounds[WARM_UP_STEPS:], strict=True))
    print(
        f"{name}, taking turns: torch {peer:.1f}, mapped with check off {off:.1f} "
        f"({off / peer:.2f}), with it on {on:.1f} ({on / peer:.2f})"
    )


def main():
    parser = make_parser(__doc__)
    parser.add_argument("--runs", type=int, default=20)
    options = parser.parse_args()
    with daemon(options) as client:
        print(
            f"{'shapes':11}{'dtype':9}{'state':11}{'check':6}"
            + "".join(f"{title:>9}" for title in TIMED_COLUMNS)
            + f"{'bytes/weight':>13}{'difference':>12}"
        )
        outcomes = [run_case(client, *case, options) for case in CASES[options.backend]]
        if options.backend == "cpu":
            take_turns(client, "distilgpt2", options)
    sys.exit(0 if all(outcomes) else "numd's weights differ from torch's")


if __name__ == "__main__":
    main()
