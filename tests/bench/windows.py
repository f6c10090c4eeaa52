#!/usr/bin/env python3
"""Times MicroAdam, M-FAC, sparse M-FAC and the pruner at full size, each beside a peer.

compare.py draws short windows, and these are as long as the defaults. Columns are median
milliseconds of wall time at a Python caller, from an idle device to an idle device:
  peer  M-FAC's closed form in plain torch; for MicroAdam, torch's fused AdamW
  numd  a mapped step() with check off and a full window, or the pruner's method on buffers
The pruner is in f32, like its peer: "setup" gives the terms of the inverse, and "prune" goes from
the gradients to weights that are 80% zeros. Exits with 1 if numd's result is not the closed form's.
On the CPU every size is cut down.
"""

import statistics
import sys
import time
from functools import partial

import torch
from harness import daemon, make_parser, milliseconds, numd, transformer_shapes
from suite.mfac_peers import DENSITY, TOPK_BLOCK, DensePeer, SparsePeer

RATE, DAMP = 1e-3, 1e-6
WARM_UP_STEPS = 3
# Idle threads of either side spin for a while, and would take cores from the other.
SETTLE_SECONDS = 0.1
PRUNER_DAMP, SPARSITY = 1e-5, 0.8
TOLERANCE = 1e-3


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


def make_params(shapes, dtype, device):
    params = [torch.zeros(shape, dtype=dtype, device=device) for shape in shapes]
    for param in params:
        param.grad = torch.randn_like(param)
    return params


def mapped(kind, client, params, **settings):
    """An optimizer whose parameters and gradients are the daemon's memory."""
    settings |= dict(client=client, name="bench", transport="map", check=False)
    optimizer = kind(params, RATE, **settings)
    optimizer.zero_grad(set_to_none=False)
    return optimizer


def time_steps(client, optimizer, options):
    """Returns the time of a step, and the bytes of state a parameter."""
    params = optimizer.param_groups[0]["params"]
    ours = timed(optimizer.step, options, partial(draw_gradients, params))
    state_bytes = client.optimizer("bench").describe()["state_bytes"]
    optimizer.discard()
    return ours, state_bytes / sum(param.numel() for param in params)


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
    peer = peer_kind(m, count, options.backend, RATE, DAMP)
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

    if route == "terms":
        outputs, method = ("v", "q"), handle.terms
        peer = partial(peer_terms, gradients, block)
    else:
        outputs = numd.Pruned._fields
        method = partial(handle.prune, client.put("dense", weights), SPARSITY)
        peer = partial(peer_prune, gradients, block, weights)
    peer_time = timed(lambda: len(peer()), options)
    our_time = timed(partial(method, store={name: name for name in outputs}), options)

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
    return peer_time, our_time, window_bytes / count, error


dense = partial(mfac, numd.torch.MFAC, DensePeer)
sparse = partial(
    mfac, partial(numd.torch.SparseMFAC, density=DENSITY, topk_block=TOPK_BLOCK), SparsePeer
)
GPT2_MEDIUM = [(50257, 1024), (1024, 1024), *transformer_shapes(24, 1024), (1024,), (1024,)]
SMALL_LIST = [(1024, 256), (256,), (256, 768), (768,)] * 4
# Each case's function, its sizes on a GPU, and its sizes on the CPU.
CASES = {
    "microadam-268M": (microadam, [[(1 << 28,)]], [[(1 << 21,)]]),
    "microadam-medium": (microadam, [GPT2_MEDIUM], [SMALL_LIST]),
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
    peer, ours, state_bytes, error = case(*sizes, client, options)
    torch.cuda.empty_cache()
    print(
        f"{name:17}"
        + "".join(f"{each:9.2f}" for each in (peer, ours, ours / peer))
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
        titles = "".join(f"{title:>9}" for title in ("peer", "numd", "ratio"))
        print(f"{'case':17}{titles}{'bytes/weight':>14}{'difference':>12}")
        outcomes = [run_case(name, client, options) for name in names]
    sys.exit(0 if all(outcomes) else "numd's results differ from the closed form's")


if __name__ == "__main__":
    main()
