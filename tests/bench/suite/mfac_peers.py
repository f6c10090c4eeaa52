"""M-FAC and sparse M-FAC on one vector of weights, in plain torch."""

import math

import torch

DENSITY, TOPK_BLOCK = 0.01, 25344
CHUNK = 1 << 27  # elements that a peer expands at a time


class DensePeer:
    """M-FAC's closed form. Filling writes rows alone, and `finish` then forms their products."""

    def __init__(self, m, count, device, rate, damp):
        self.m, self.count, self.device, self.steps = m, count, device, 0
        self.rate, self.damp = rate, damp
        self.param = torch.zeros(count, device=device)
        self.gram = torch.zeros(m, m, dtype=torch.float64, device=device)
        self.identity = torch.eye(m, dtype=torch.float64, device=device)
        self.make_window()

    def make_window(self):
        self.window = torch.zeros(self.m, self.count, device=self.device)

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
        factor, _ = torch.linalg.cholesky_ex(self.gram + self.m * self.damp * self.identity)
        weights = torch.cholesky_solve(self.identity[:, row, None], factor)
        self.param.sub_(self.combine(self.m * weights.float().squeeze(1)), alpha=self.rate)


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
        self.places = torch.zeros(self.m, slots, dtype=torch.int32, device=self.device)
        self.values = torch.zeros(self.m, slots, device=self.device)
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
