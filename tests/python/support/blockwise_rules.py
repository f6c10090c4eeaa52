"""Blockwise quantization in plain NumPy. Every step is exact, so results must match to the bit."""

import numpy as np

f32 = np.float32
# fmt: off
NF4 = f32([
    -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635,
    -0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725,
    0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941,
    0.7229568362236023, 1.0,
])
# fmt: on
FP4 = f32(np.outer([1, -1], [0, 1 / 192, 2 / 3, 1, 1 / 3, 1 / 2, 1 / 6, 1 / 4])).flatten()
FP4_BORDERS = f32([0.00260417, 0.0859375, 0.20833333, 0.29166667, 0.4166667, 0.583333, 0.8333333])
CENTRES = np.concatenate(
    [10.0 ** (d - 6) * (0.1 + 0.9 * (np.arange(2**d) + 0.5) / 2**d) for d in range(7)]
)
DYNAMIC = f32(np.sort([*-CENTRES, 0, *CENTRES, 1]))
VALUES = {"dynamic8": DYNAMIC, "fp4": FP4, "nf4": NF4}


def borders(values):
    return (values[:-1] + values[1:]) * f32(0.5)


def encode(z, format, book=DYNAMIC):
    """Codes, packed if they have four bits."""
    if format == "dynamic8":
        below, above = (np.searchsorted(borders(book), z, side) for side in ("left", "right"))
        return np.where(below % 2, above, below).astype(np.uint8)
    z = np.pad(z, (0, len(z) % 2))
    if format == "nf4":
        codes = np.searchsorted(borders(NF4), z)
    else:
        codes = np.argsort(FP4[:8])[np.searchsorted(FP4_BORDERS, abs(z))] + 8 * (z < 0)
    return (16 * codes[::2] + codes[1::2]).astype(np.uint8)


def unpack(q, format, count):
    return q if format == "dynamic8" else np.stack(np.divmod(q, 16), 1).flatten()[:count]


def quantize(x, format, block, book=DYNAMIC):
    absmax = np.maximum.reduceat(abs(x), np.arange(0, len(x), block))
    absmax[absmax < 2.0**-126] = 0
    inverse = np.divide(1, absmax, out=np.zeros_like(absmax), where=absmax > 0)
    return encode(x * inverse[np.arange(len(x)) // block], format, book), absmax


def dequantize(q, absmax, format, block, count, values=None):
    values = VALUES[format] if values is None else values
    return values[unpack(q, format, count)] * absmax[np.arange(count) // block]
