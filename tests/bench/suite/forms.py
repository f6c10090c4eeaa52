"""The forms in which callers hold tensors, and the conversions that a peer needs to use them."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from harness import numd

from .problems import Tensors

dtype_name = numd._tensors.dtype_name


def to_arrays(tensors: Tensors) -> dict[str, Any]:
    """NumPy has no bf16, so a caller holds those as torch tensors on the host."""
    hosted = {name: x.cpu() for name, x in tensors.items()}
    return {name: x if x.dtype == torch.bfloat16 else x.numpy() for name, x in hosted.items()}


def from_arrays(arrays: Mapping[str, Any], device: str) -> Tensors:
    return {name: torch.as_tensor(array, device=device) for name, array in arrays.items()}


def to_objects(tensors: Tensors) -> dict[str, Any]:
    """The objects that stand for them in JSON."""
    return {
        name: {"dtype": dtype_name(x.dtype), "shape": x.shape, "data": x.flatten().tolist()}
        for name, x in tensors.items()
    }


def from_json(text: str | bytes, like: Tensors, device: str) -> Tensors:
    objects = json.loads(text)
    return {
        name: torch.from_numpy(np.array(objects[name]["data"])).to(device, x.dtype).view(x.shape)
        for name, x in like.items()
    }


def to_file(tensors: Tensors, path: Path) -> Path:
    safetensors.torch.save_file({name: x.contiguous() for name, x in tensors.items()}, path)
    return path


from_file: Callable[..., Tensors] = safetensors.torch.load_file


def to_text(argument: Any) -> str:
    """An argument as a query, libnumd and numctl take it."""
    if isinstance(argument, list):
        return json.dumps(argument, separators=(",", ":"))
    return argument if isinstance(argument, str) else json.dumps(argument)
