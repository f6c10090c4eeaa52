#!/usr/bin/env python3
"""Times MicroAdam, M-FAC, sparse M-FAC and the pruner's setup in numd, each beside a peer.

Columns are median milliseconds of wall time, from an idle device to an idle device:
  peer     M-FAC's closed form in plain torch; for MicroAdam, torch's fused AdamW
  daemon   the part of a request that numd reports in Server-Timing
  request  one request on resident gradients, with check off and a full window
  shared   the same straight after another process's kernel, so that the card changes context
The ratio is request to peer. The pruner is in f32, like its peer: "setup" gives the terms of the
inverse, and "prune" goes from the gradients to weights that are 80% zeros. Exits with 1 if numd's
result is not the closed form's. On the CPU every size is cut down.
"""

import http.client
import math
import statistics
import sys
import time
from contextlib import closing
from functools import partial

import torch
from optimizer_step import (
    RATE,
    SETTLE_SECONDS,
    SHAPES,
    WARM_UP_STEPS,
    daemon,
    make_params,
    make_parser,
    milliseconds,
    numd,
)
from solves import time_numd

DAMP = 1e-6
DENSITY, TOPK_BLOCK = 0.01, 25344
PRUNER_DAMP, SPARSITY = 1e-5, 0.8
TOLERANCE = 1e-3
CHUNK = 1 << 27  # elements that a peer expands at a time


class DensePeer:
    """M-FAC's closed form. Filling writes rows alone, and `finish` then forms their products."""

    def __init__(self, m, count, device):
        self.m, self.count, self.device, self.steps = m, count, device, 0
        self.param = torch.zeros(count, device=device)
        self.gram = torch.zeros(m, m, dtype=torch.float64, device=device)
        self.identity = torch.eye(m, dtype=torch.float64, device=device)
        self.make_window()

    def make_window(self):
        self.window = torch.empty(self.m, self.count, device=self.device)

    def fill(self, row, gradient):
        """Writes a random row, which is also left in `gradient`."""
        self.window[row] = gradient.normal_()

    def echo(self, row, gradient):
        """Random rows are nearly orthogonal, so only a gradient near one puts the solve to work."""
        gradient.normal_().add_(self.window[row])

    def column_ranges(self):
        return self.window.split(CHUNK // self.m, dim=1)

    def finish(self):
        for columns in self.column_ranges():
            self.gram += columns @ columns.T

    def admit(self, row, gradient):
        self.window[row] = gradient
        return self.window @ gradient

    def combine(self, weights):
        return weights @ self.window

    def step(self, gradient):
        row = self.steps % self.m
        self.steps += 1
        self.gram[row] = self.gram[:, row] = self.admit(row, gradient).double()
        factor, _ = torch.linalg.cholesky_ex(self.gram + self.m * DAMP * self.identity)
        weights = torch.cholesky_solve(self.identity[:, row, None], factor)
        self.param.sub_(self.combine(self.m * weights.float().squeeze(1)), alpha=RATE)


class SparsePeer(DensePeer):
    """The same on top-k rows. It is filled with rows that top-k keeps whole, leaving no error."""

    def make_window(self):
        whole, rest = divmod(self.count, TOPK_BLOCK)
        cuts = [(0, whole, TOPK_BLOCK), (whole * TOPK_BLOCK, 1, rest)]
        self.cuts = []
        for start, blocks, length in (cut for cut in cuts if cut[1] * cut[2]):
            starts = start + length * torch.arange(blocks, device=self.device)[:, None]
            self.cuts.append((start, starts, length, math.ceil(length * DENSITY)))
        slots = sum(len(starts) * kept for _, starts, _, kept in self.cuts)
        self.places = torch.empty(self.m, slots, dtype=torch.int32, device=self.device)
        self.values = torch.empty(self.m, slots, device=self.device)
        self.error = torch.zeros_like(self.param)

    def spread(self, places, values, out):
        return out.zero_().index_add_(0, places, values)

    def fill(self, row, gradient):
        places = []
        for _, starts, length, kept in self.cuts:
            gaps = torch.randint(length - kept + 1, (len(starts), kept), device=self.device)
            places.append(starts + gaps.sort().values + torch.arange(kept, device=self.device))
        self.places[row] = torch.cat([each.flatten() for each in places])
        self.spread(self.places[row], self.values[row].normal_(), gradient)

    def echo(self, row, gradient):
        self.spread(self.places[row], torch.normal(self.values[row], 1), gradient)

    def column_ranges(self):
        blocks, kept = max(CHUNK // self.m // TOPK_BLOCK, 1), math.ceil(TOPK_BLOCK * DENSITY)
        pairs = zip(*(x.split(blocks * kept, 1) for x in (self.places, self.values)), strict=True)
        width = blocks * TOPK_BLOCK
        for index, (places, values) in enumerate(pairs):
            columns = values.new_zeros(self.m, min(width, self.count - index * width))
            yield columns.scatter_(1, places.long() - index * width, values)

    def row_ranges(self):
        rows = max(CHUNK // self.places.shape[1], 1)
        return [slice(first, first + rows) for first in range(0, self.m, rows)]

    def admit(self, row, gradient):
        self.error += gradient
        chosen = []
        for start, starts, length, kept in self.cuts:
            blocks = self.error[start : start + len(starts) * length].view(-1, length)
            chosen.append((blocks.abs().topk(kept, sorted=False).indices + starts).flatten())
        places = self.places[row] = torch.cat(chosen)
        self.values[row] = self.error[places]
        self.error.index_fill_(0, places, 0)
        dense = self.spread(places, self.values[row], torch.empty_like(gradient))
        return torch.cat(
            [(dense[self.places[rows]] * self.values[rows]).sum(1) for rows in self.row_ranges()]
        )

    def combine(self, weights):
        total = torch.zeros_like(self.param)
        for rows in self.row_ranges():
            terms = self.values[rows] * weights[rows, None]
            total.index_add_(0, self.places[rows].flatten(), terms.flatten())
        return total


def whitened(gradients, block):
    """For each block, the diagonal of L, and W = L^-1 G, where L L^T = m damp I + G G^T."""
    m = len(gradients)
    blocks = gradients.view(m, -1, block).transpose(0, 1)
    shift = m * PRUNER_DAMP * torch.eye(m, device=gradients.device)
    factor, _ = torch.linalg.cholesky_ex(torch.baddbmm(shift, blocks, blocks.mT))
    solved = torch.linalg.solve_triangular(factor, blocks, upper=False)
    return factor.diagonal(dim1=1, dim2=2), solved


def peer_terms(gradients, block):
    pivots, solved = whitened(gradients, block)
    scales = pivots / PRUNER_DAMP
    return {"v": (solved * scales[..., None]).transpose(0, 1), "q": (pivots * scales).T}


def peer_prune(gradients, block, weights, mask=None):
    """Near ties may fall either way, so results are compared under one `mask`."""
    _, solved = whitened(gradients, block)
    diagonal = (1 - solved.square().sum(1)).flatten() / PRUNER_DAMP
    saliency = weights.square() / (2 * diagonal)
    if mask is None:
        mask = saliency > saliency.sort().values[int(SPARSITY * len(weights)) - 1]
    shift = torch.where(mask, 0, -weights / diagonal).view(-1, block, 1)
    change = (shift - solved.mT @ (solved @ shift)).flatten() / PRUNER_DAMP
    return {"weights": (weights + change) * mask, "saliency": saliency}


def difference(ours, theirs):
    error, size = (x.norm(dtype=torch.float64) for x in (ours.view(theirs.shape) - theirs, theirs))
    return (error / size).item()


def timed(work, options, prepare=lambda: None):
    """The median time of `work`. `prepare` is not timed."""
    time.sleep(SETTLE_SECONDS)
    runs = []
    for _ in range(WARM_UP_STEPS + options.runs):
        prepare()
        runs.append(milliseconds(work, options.backend)[0])
    return statistics.median(runs[WARM_UP_STEPS:])


def time_request(client, path, options, prepare):
    """The three times. For the first two, the daemon was the last to use the device."""
    connection = http.client.HTTPConnection(client.url.removeprefix("http://"))
    inside = []

    def prepare_and_hand_over():
        milliseconds(prepare, options.backend)
        time_numd(connection, "/v1/ops/arange?out_shape=1&store.x=handed_over")

    def request():
        inside.append(time_numd(connection, path) / 1e3)

    with closing(connection):
        alone = timed(request, options, prepare_and_hand_over)
        return statistics.median(inside[WARM_UP_STEPS:]), alone, timed(request, options, prepare)


def mapped(kind, client, params, **settings):
    """An optimizer whose parameters and gradients are the daemon's memory."""
    settings |= dict(client=client, name="bench", transport="map", check=False)
    optimizer = kind(params, RATE, **settings)
    optimizer.zero_grad(set_to_none=False)
    return optimizer


def time_steps(client, optimizer, options):
    """Returns the times of a request, and the bytes of state a parameter."""
    remote, params = client.optimizer("bench"), optimizer.param_groups[0]["params"]
    fresh = partial(draw_gradients, params)
    times = time_request(client, "/v1/optimizers/bench/step?check=false", options, fresh)
    state_bytes = remote.describe()["state_bytes"]
    optimizer.discard()
    return *times, state_bytes / sum(param.numel() for param in params)


def draw_gradients(params):
    """One gradient, stepped again and again, would fill a window with dependent rows."""
    for param in params:
        param.grad.normal_()


def microadam(shapes, client, options):
    params = make_params(shapes, torch.bfloat16, options.backend)
    peer = timed(torch.optim.AdamW(params, RATE, fused=True).step, options)
    optimizer = mapped(numd.torch.MicroAdam, client, params, m=10)
    for _ in range(10):
        draw_gradients(params)
        optimizer.step()
    return peer, *time_steps(client, optimizer, options), None


def mfac(kind, peer_kind, m, count, client, options):
    peer = peer_kind(m, count, options.backend)
    (param,) = make_params([(count,)], torch.float32, options.backend)
    optimizer = mapped(kind, client, [param], m=m, damp=DAMP)
    for row in range(m):
        peer.fill(row, param.grad)
        optimizer.step()
    peer.finish()

    param.zero_()
    peer.echo(m // 2, param.grad)
    optimizer.step()
    peer.step(param.grad)
    error = difference(param, peer.param)
    peer_time = timed(lambda: peer.step(param.grad), options, partial(draw_gradients, [param]))
    return peer_time, *time_steps(client, optimizer, options), error


def pruner(route, m, count, block, client, options):
    weights = torch.randn(count, device=options.backend)
    gradients = torch.randn(m, count, device=options.backend)
    handle = client.define_pruner(
        "bench", count, m, block=block, damp=PRUNER_DAMP, compensated=False
    )
    for row in gradients:
        handle.add(row)

    path = f"/v1/pruners/bench/{route}?"
    if route == "terms":
        outputs = ("v", "q")
        peer = partial(peer_terms, gradients, block)
    else:
        outputs = numd.Pruned._fields
        client.put("dense", weights)
        path += f"weights=@dense&sparsity={SPARSITY}&"
        peer = partial(peer_prune, gradients, block, weights)
    path += "&".join(f"store.{name}={name}" for name in outputs)
    peer_time = timed(lambda: len(peer()), options)
    times = time_request(client, path, options, weights.sum)

    ours = {name: torch.from_numpy(client.get(name)).to(options.backend) for name in outputs}
    theirs = peer(ours["mask"].bool()) if "mask" in ours else peer()
    errors = [difference(ours[name], theirs[name]) for name in theirs]
    if "mask" in ours:
        errors.append((ours["mask"].bool() != peer()["weights"].bool()).float().mean().item())
    error = torch.tensor(errors).max().item()  # Python's max can pass over NaN
    window_bytes = handle.describe()["window_bytes"]
    handle.delete()
    for buffer in client.buffers():
        client.delete(buffer)
    return peer_time, *times, window_bytes / count, error


dense = partial(mfac, numd.torch.MFAC, DensePeer)
sparse = partial(
    mfac, partial(numd.torch.SparseMFAC, density=DENSITY, topk_block=TOPK_BLOCK), SparsePeer
)
SMALL_LIST = [(1024, 256), (256,), (256, 768), (768,)] * 4
# Each case's function, its sizes on a GPU, and its sizes on the CPU.
CASES = {
    "microadam-268M": (microadam, [SHAPES["268M"]], [[(1 << 21,)]]),
    "microadam-medium": (microadam, [SHAPES["medium"]], [SMALL_LIST]),
    "dense-1M": (dense, (1024, 1_000_000), (64, 50_000)),
    "dense-11M": (dense, (512, 11_000_000), (32, 550_000)),
    "sparse-11M": (sparse, (1024, 11_000_000), (64, 110_000)),
    "sparse-110M": (sparse, (1024, 110_000_000), (64, 1_100_000)),
    "pruner-setup": (partial(pruner, "terms"), (256, 1 << 20, 2048), (32, 1 << 16, 256)),
    "pruner-prune": (partial(pruner, "prune"), (256, 1 << 20, 2048), (32, 1 << 16, 256)),
}


def run_case(name, client, options):
    """Prints its line, and returns whether the result was right."""
    case, full, small = CASES[name]
    torch.manual_seed(0)
    sizes = full if options.backend == "cuda" else small
    peer, inside, request, shared, state_bytes, error = case(*sizes, client, options)
    torch.cuda.empty_cache()
    print(
        f"{name:17}"
        + "".join(f"{each:9.2f}" for each in (peer, inside, request, shared, request / peer))
        + f"{state_bytes:14.3f}{'-' if error is None else f'{error:.1e}':>12}"
    )
    return error is None or error < TOLERANCE


def main():
    parser = make_parser(__doc__)
    parser.add_argument("cases", nargs="*", help=f"the starts of names among {', '.join(CASES)}")
    parser.add_argument("--runs", type=int, default=10)
    options = parser.parse_args()
    for start in options.cases:
        if not any(name.startswith(start) for name in CASES):
            parser.error(f"no case's name starts with {start}")
    names = [name for name in CASES if name.startswith(tuple(options.cases or CASES))]
    sys.stdout.reconfigure(line_buffering=True)
    with daemon(options) as client:
        titles = "".join(
            f"{title:>9}" for title in ("peer", "daemon", "request", "shared", "ratio")
        )
        print(f"{'case':17}{titles}{'bytes/weight':>14}{'difference':>12}")
        outcomes = [run_case(name, client, options) for name in names]
    sys.exit(0 if all(outcomes) else "numd's results differ from the closed form's")


if __name__ == "__main__":
    main()
