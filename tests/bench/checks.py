#!/usr/bin/env python3
"""Times what `check` adds to the linear-algebra ops, on resident inputs.

Each cell has median microseconds by Server-Timing, with the three kinds of call taking turns:
  off    check=false
  again  the default, on a buffer that has been checked before
  first  the default, on a buffer that has not, as with a new version or a mappable one
With --peer, `off` is followed by the default call on that other build of the daemon.
"""

import argparse
import contextlib
import statistics

import torch
from harness import RawSocket, daemon, make_parser
from served import SHAPES

ENOUGH_MICROSECONDS = 60_000
# The last input of each is the one that is checked.
CALLS = {
    "cholesky": "cholesky?store.factor=result&a=@a",
    "cholesky_solve": "cholesky_solve?store.x=result&b=@b1&factor=@factor",
    "64 columns": "cholesky_solve?store.x=result&b=@b64&factor=@factor",
    "spd_solve": "spd_solve?store.x=result&b=@b1&a=@a",
}


class Served:
    def __init__(self, client):
        self.client = client
        self.connection = RawSocket(client.url)

    def load(self, a, sides):
        self.client.put_many(sides)
        self.client.cholesky(self.client.put("a", a), check=False, store="factor")

    def time(self, call):
        """A small call goes first, to take the cost of turning the card over from the peer."""
        self.client.call("arange", out_shape=[1], store="handed_over")
        return 1e3 * self.connection.daemon_milliseconds(self.connection.encode(f"/v1/ops/{call}"))

    def time_first(self, call):
        """Renaming a buffer to its own name gives it a new version, and moves no byte."""
        name = call.rpartition("@")[2]
        rename = self.connection.encode(f"/v1/buffers/{name}?move=true", {"buffer": name}, "PUT")
        self.connection.exchange(rename)
        return self.time(call)


def time_call(call, ours, peer):
    kinds = [lambda: ours.time(f"{call}&check=false")]
    kinds += [lambda: peer.time(call)] if peer else []
    kinds += [lambda: ours.time(call), lambda: ours.time_first(call)]
    rounds = []
    while len(rounds) < 4 or (len(rounds) < 40 and sum(map(sum, rounds)) < ENOUGH_MICROSECONDS):
        # Whatever follows the other daemon's turn is slower, so only the second of a pair counts.
        rounds.append([[kind(), kind()][1] for kind in kinds])
    return [statistics.median(times) for times in zip(*rounds[1:], strict=True)]


def make_inputs(shape, device):
    batch, n = map(int, shape.split("x"))
    x = torch.randn(batch, n, n, device=device)
    a = (x @ x.mT).div_(n)
    a.diagonal(dim1=1, dim2=2).add_(0.01)
    return a, {f"b{columns}": torch.randn(batch, n, columns) for columns in (1, 64)}


def print_row(title, cells, form):
    print(f"{title:>9}", *(" ".join(f"{v:{form}}" for v in cell) for cell in cells), sep=" |")


def main():
    parser = make_parser(__doc__)
    parser.add_argument("--shapes", nargs="+", default=SHAPES.split(), metavar="BATCHxN")
    parser.add_argument("--peer", help="another daemon's program")
    options = parser.parse_args()
    with contextlib.ExitStack() as stack:
        ours, peer = Served(stack.enter_context(daemon(options))), None
        if options.peer:
            other = argparse.Namespace(numd=options.peer, backend=options.backend)
            peer = Served(stack.enter_context(daemon(other)))
        kinds = ["off", *(["peer"] if peer else []), "again", "first"]
        print_row("", [[title] for title in CALLS], f"^{7 * len(kinds) - 1}")
        print_row("batch x n", [kinds] * len(CALLS), ">6")
        rows = []
        for shape in options.shapes:
            inputs = make_inputs(shape, options.backend)
            for served in filter(None, (ours, peer)):
                served.load(*inputs)
            del inputs
            torch.cuda.empty_cache()
            rows.append([time_call(call, ours, peer) for call in CALLS.values()])
            print_row(shape, rows[-1], "6.0f")
    means = torch.tensor(rows).log().mean(0).exp()
    print_row("geo. mean", means.tolist(), "6.0f")
    print_row("over off", (means / means[:, :1]).tolist(), "6.2f")


if __name__ == "__main__":
    main()
