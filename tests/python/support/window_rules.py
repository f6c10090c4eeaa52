"""MicroAdam and M-FAC in NumPy, and what their tests share.

Choosing and encoding are in f32, since one different choice changes all that follows. Updates and
weights are in f64.
"""

import json
import math

import numpy as np
import safetensors.torch
import torch

F32 = np.float32

# Small enough for windows to wrap and for tensors to have several blocks.
SMALL = {
    "microadam": {"lr": 0.01, "m": 3, "density": 0.1, "topk_block": 64, "quant_block": 33},
    "mfac": {"lr": 0.01, "m": 3, "damp": 0.01},
    "sparse_mfac": {"lr": 0.01, "m": 3, "damp": 0.01, "density": 0.1, "topk_block": 64},
}


def to_bf16(x):
    return torch.from_numpy(np.asarray(x, F32)).bfloat16().float().numpy()


def bf16_below(x):
    cut = (x.view(np.uint32) & 0xFFFF0000).view(F32)
    return np.where(cut > x, (cut.view(np.uint32) + 0x10000).view(F32), cut)


def top_positions(x, block, density):
    chosen = []
    for start in range(0, len(x), block):
        order = np.argsort(-np.abs(x[start : start + block]), kind="stable")
        chosen.append(start + np.sort(order[: math.ceil(len(order) * density)]))
    return np.concatenate(chosen)


class MicroAdam:
    """With f32 as the arithmetic's type."""

    def __init__(self, weights, *, m, density, topk_block, quant_block, **hyper):
        self.weights = np.array(weights, float)
        self.density, self.topk_block, self.quant_block = density, topk_block, quant_block
        self.hyper = {"betas": (0.9, 0.999), "eps": 1e-8, "alpha": 0, "weight_decay": 0} | hyper
        self.rows = np.zeros((m, len(weights)))
        self.steps = 0
        self.encode(np.zeros(len(weights), F32))

    def ranges(self):
        """The low end, and the distance between codes, for each element."""
        block = np.arange(len(self.weights)) // self.quant_block
        return self.lo[block], ((self.hi - self.lo) / F32(15))[block]

    def encode(self, x):
        starts = np.arange(0, len(x), self.quant_block)
        self.lo = bf16_below(np.minimum.reduceat(x, starts))
        self.hi = -bf16_below(-np.maximum.reduceat(x, starts))
        lo, unit = self.ranges()
        units = np.divide(x - lo, unit, out=np.zeros_like(x), where=unit != 0)
        self.codes = np.floor(units + F32(0.5)).clip(0, 15).astype(np.uint8)

    def decode(self, factor):
        lo, unit = self.ranges()
        return (self.codes * unit.astype(float) + lo).astype(F32) * F32(factor)

    def step(self, grad, **changes):
        hyper, m = self.hyper | changes, len(self.rows)
        total = grad + self.decode(1)
        at = top_positions(total, self.topk_block, self.density)
        row = np.zeros_like(total)
        row[at] = to_bf16(total[at])
        self.rows[self.steps % m] = row
        self.encode(total - row)
        ages = (self.steps - np.arange(m)) % m
        self.steps += 1

        mean, square = (
            (1 - beta) / (1 - beta**self.steps) * beta**ages @ self.rows**power
            for power, beta in enumerate(hyper["betas"], 1)
        )
        update = mean / (np.sqrt(square) + hyper["eps"])
        if hyper["alpha"]:
            update += self.decode(hyper["alpha"])
            self.encode(self.decode(1 - hyper["alpha"]))
        self.weights -= hyper["lr"] * (hyper["weight_decay"] * self.weights + update)


class Mfac:
    """Sparse if it has a density."""

    def __init__(self, weights, *, m, density=None, topk_block=25344, state_dtype="f32", **hyper):
        self.weights = np.array(weights, float)
        self.density, self.topk_block = density, topk_block
        self.round = to_bf16 if state_dtype == "bf16" else np.asarray
        self.hyper = {"lr": 1e-3, "damp": 1e-6, "weight_decay": 0} | hyper
        self.rows = np.zeros((m, len(weights)))
        self.gram = np.zeros((m, m))
        self.error = np.zeros(len(weights), F32)
        self.steps = 0

    def remember(self, grad):
        """Puts the next row in the window, and returns the positions that it has."""
        self.error = self.round(self.error + self.round(grad))
        at = top_positions(self.error, self.topk_block, self.density or 1)
        row = self.rows[self.steps % len(self.rows)]
        row[:] = 0
        row[at], self.error[at] = self.error[at], 0
        self.steps += 1
        return at

    def step(self, grad, **changes):
        hyper, m = self.hyper | changes, len(self.rows)
        j = self.steps % m
        self.remember(grad)
        self.gram[j] = self.gram[:, j] = self.rows @ self.rows[j]
        unit = np.eye(m)
        update = m * np.linalg.solve(self.gram + m * hyper["damp"] * unit, unit[j]) @ self.rows
        self.weights -= hyper["lr"] * (hyper["weight_decay"] * self.weights + update)


RULES = {"microadam": MicroAdam, "mfac": Mfac, "sparse_mfac": Mfac}


def normal(seed, *shape, scale=1.0):
    return (scale * np.random.default_rng(seed).standard_normal(shape)).astype(F32)


def change_error(ours, reference, start):
    """The error in weights, beside how far they moved."""
    ours, reference, start = (torch.as_tensor(x).double() for x in (ours, reference, start))
    return ((ours - reference).norm() / (reference - start).norm()).item()


def define(client, algorithm, weights, **options):
    """The optimizer "run" of the one parameter "w"."""
    client.put("w", weights)
    return client.define_optimizer("run", algorithm, params=["w"], **options)


def state_of(optimizer):
    """The tensors of its file, with the parameters."""
    return safetensors.torch.load(optimizer.export_state(params=True))


def metadata_of(file):
    return json.loads(file[8 : 8 + int.from_bytes(file[:8], "little")])["__metadata__"]


def bits_of(optimizer):
    return {
        name: tensor.reshape(-1).view(torch.uint8).numpy().tobytes() if tensor.numel() else b""
        for name, tensor in state_of(optimizer).items()
    }


def recorded_case(data, name):
    """The definition's keys, and the tensors, of a run of ista-daslab-optimizers."""
    file = (data / f"vectors/ista/{name}.safetensors").read_bytes()
    options = json.loads(metadata_of(file)["case"])
    for key in ("op", "dtype", "d", "steps"):
        del options[key]
    if "beta1" in options:
        options["betas"] = [options.pop("beta1"), options.pop("beta2")]
    return options, safetensors.torch.load(file)


def assert_window_is_recorded(state, owner, options, recorded):
    """The recording has each block's slots in any order."""
    kept = math.ceil(options["topk_block"] * options["density"])
    indices = recorded["win_idx"].long() & 0xFFFF
    order = (torch.arange(indices.shape[1]) // kept * 65536 + indices).argsort(dim=1)
    assert torch.equal(state[f"{owner}:window.indices"], recorded["win_idx"].gather(1, order))
    assert torch.equal(state[f"{owner}:window"], recorded["win_val"].gather(1, order))
