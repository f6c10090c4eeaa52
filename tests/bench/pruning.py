#!/usr/bin/env python3
"""Times the pruner on a resident window, beside the same closed form in torch on the same device.

Setup is all that saliencies take: a call with a sparsity of 0. Figures are median milliseconds,
from an idle device to an idle device; numd's leave out HTTP. Exits with 1 if the two disagree.
"""

import statistics
import sys
import time

import torch
from harness import RawSocket, daemon, make_parser

DAMP = 1e-5
STORES = "&".join(f"store.{name}={name}" for name in ("weights", "mask", "saliency", "diagonal"))


def diagonal_in_torch(grads, block, dtype):
    m = len(grads)
    g = grads.view(m, -1, block).transpose(0, 1).to(dtype)
    gram = g @ g.mT
    gram.diagonal(dim1=1, dim2=2).add_(m * DAMP)
    w = torch.linalg.solve_triangular(torch.linalg.cholesky(gram), g, upper=False)
    return (1 - w.square_().sum(1)).flatten() / DAMP


def time_torch(*arguments):
    start = time.perf_counter()
    diagonal_in_torch(*arguments)[0].item()
    return 1e3 * (time.perf_counter() - start)


def median_of(measure):
    measure()
    return statistics.median(measure() for _ in range(5))


def compare(client, connection, grads, block, dtype):
    def time_pruning(sparsity):
        path = f"/v1/pruners/bench/prune?weights=@w&sparsity={sparsity}&{STORES}"
        return median_of(lambda: connection.daemon_milliseconds(connection.encode(path)))

    settings = {"block": block, "damp": DAMP, "compensated": dtype == torch.float64}
    pruner = client.define_pruner("bench", grads.shape[1], len(grads), paged=False, **settings)
    for rows in grads.split(16):
        pruner.add(rows)
    setup, whole = time_pruning(0), time_pruning(0.5)
    pruner.delete()

    wanted = diagonal_in_torch(grads, block, dtype).cpu()
    if not (torch.from_numpy(client.get("diagonal")) - wanted).norm() <= 1e-4 * wanted.norm():
        sys.exit("the diagonal differs from torch's")
    theirs = median_of(lambda: time_torch(grads, block, dtype))
    print(f"{dtype!s:>13} {setup:9.1f} {theirs:9.1f} {theirs / setup:6.2f} {whole:9.1f}")


def main():
    parser = make_parser(__doc__)
    parser.add_argument("--size", type=int, default=1 << 20, help="a multiple of the block")
    parser.add_argument("--block", type=int, default=2048)
    parser.add_argument("--m", type=int, default=256)
    options = parser.parse_args()
    with daemon(options) as client:
        connection = RawSocket(client.url)
        device = client.info()["backend"]
        grads = torch.randn(options.m, options.size, device=device).mul_(0.01)
        client.put("w", torch.randn(options.size))
        print(f"{'':>13} {'setup':>9} {'torch':>9} {'ratio':>6} {'to 50%':>9}")
        for dtype in (torch.float32, torch.float64):
            compare(client, connection, grads, options.block, dtype)


if __name__ == "__main__":
    main()
