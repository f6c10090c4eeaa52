"""The int8 formulas in plain NumPy, and what their tests share."""

import numpy as np
import torch
from safetensors.torch import load_file

FLOATS = [torch.float32, torch.float16, torch.bfloat16]


def recorded(data, name):
    return load_file(data / f"vectors/bitsandbytes/{name}.safetensors")


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def codes(*shape, seed=0):
    return np.random.default_rng(seed).integers(-128, 128, shape, dtype=np.int8)


def assert_same(ours, expected):
    """In dtype, shape and every element."""
    torch.testing.assert_close(torch.as_tensor(ours), torch.as_tensor(expected), rtol=0, atol=0)


def split(x, threshold):
    """x in f32 with zeros for its outliers, and where those are."""
    x = x.float().numpy()
    outliers = abs(x) >= (threshold or np.inf)
    return np.where(outliers, np.float32(0), x), outliers


def encode(inliers, axis):
    """The codes, and the absmax along an axis."""
    absmax = abs(inliers).max(axis, initial=0, keepdims=True)
    factor = np.float32(127) / np.where(absmax > 0, absmax, np.float32(1))
    return np.rint(inliers * factor).astype(np.int8), absmax.squeeze(axis)


def vectorwise(x, threshold):
    inliers, outliers = split(x, threshold)
    q, absmax = encode(inliers, -1)
    columns = np.flatnonzero(outliers.any(tuple(range(x.ndim - 1))))
    q[..., columns] = 0
    return q, absmax, columns
