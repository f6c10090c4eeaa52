"""Hooks that give schemathesis well-formed bodies in the formats that no schema describes."""

import io

import numpy as np
import safetensors.numpy
import schemathesis
from hypothesis import strategies
from hypothesis.extra.numpy import array_shapes, arrays

TENSORS = arrays(
    strategies.sampled_from(["f8", "f4", "f2", "i8", "i1", "u1", "?"]),
    array_shapes(min_dims=0, min_side=0, max_side=3),
)
FILES = strategies.dictionaries(strategies.sampled_from(["a", "b", "x", "q", "factor"]), TENSORS)


def as_npy(array):
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


schemathesis.openapi.media_type("application/x-npy", TENSORS.map(as_npy))
schemathesis.openapi.media_type("application/x-safetensors", FILES.map(safetensors.numpy.save))
