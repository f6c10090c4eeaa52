"""Splits a state_dict into tensors and JSON, and puts it together again.

Unlike a pickle, the JSON can name only the types below, so loading it runs no code. Lists, strings,
None, booleans and ordinary numbers stand for themselves. Any other value is an object whose one key
is its tag. A tensor's node has the key under which the tensor is stored.
"""

import base64
import functools
import math
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import PosixPath, PurePosixPath
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from ..._errors import Conflict
from ..._tensors import DTYPES

Node: TypeAlias = Any

DTYPE_NAMES = {getattr(torch, long): short for short, (long, _) in DTYPES.items()}
"""The dtypes that numd has. A tensor of any other is stored as its bytes."""

_TORCH_DTYPES = {str(d): d for d in vars(torch).values() if isinstance(d, torch.dtype)}
_LARGEST_EXACT = 2**53
_LONGEST_KEY = 190
_MOST_DIMENSIONS = 8
_NUMPY_KINDS = "biufcSUMm"
_MAPPINGS: dict[str, Any] = {"dict": dict, "ordered": OrderedDict, "counter": Counter}
_COLLECTIONS: dict[str, Any] = {
    "tuple": tuple,
    "set": set,
    "frozenset": frozenset,
    "size": torch.Size,
}
_TAGS = {kind: tag for tag, kind in (_MAPPINGS | _COLLECTIONS).items()}
_FACTORIES = {kind.__name__: kind for kind in (dict, list, set, int, float, str)}


def is_sharded(value: object) -> bool:
    """Whether it is a DTensor. Whoever holds one has imported its module, which is slow to load."""
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def local(tensor: Any) -> Tensor:
    """This rank's shard of a DTensor, or else the tensor itself."""
    shard: Tensor = tensor._local_tensor if is_sharded(tensor) else tensor
    return shard


def place_of(tensor: Tensor) -> tuple[Any, ...]:
    """This is the same for two tensors just if they are the same view of the same memory."""
    return tensor.data_ptr(), tensor.device, tensor.dtype, tensor.shape, tensor.stride()


class Encoder:
    """Gives the nodes of values, and collects their tensors without copying them."""

    def __init__(self) -> None:
        self.tensors: dict[str, Tensor] = {}
        self.sharded: set[str] = set()
        """The parts that hold a DTensor."""
        self.meshes: dict[str, Any] = {}
        self.placements: dict[str, Any] = {}
        self._part = ""

    def encode(self, part: str, value: Any) -> Node:
        self._part = part
        try:
            return self._node(value, "")
        except RecursionError:
            raise TypeError(f"cannot store the part {part!r}: its state contains itself") from None

    def _node(self, value: Any, path: str) -> Node:
        kind = type(value)
        if kind is Tensor or kind is torch.nn.Parameter:
            return self._tensor(value, path)
        if value is None or kind is str or kind is bool:
            return value
        if kind is int:
            return value if abs(value) <= _LARGEST_EXACT else {"int": hex(value)}
        if kind is float:
            return value if math.isfinite(value) else {"float": repr(value)}
        if kind is list:
            return self._items(value, path)
        if (tag := _TAGS.get(kind)) in _COLLECTIONS:
            return {tag: self._items(value, path)}
        if tag:
            pairs = {tag: self._pairs(value, path)}
            if (versions := getattr(value, "_metadata", None)) is None:
                return pairs
            return {"versioned": [pairs, self._node(versions, _joined(path, "_metadata"))]}
        return self._rare(value, path)

    def _items(self, values: Iterable[Any], path: str) -> list[Node]:
        return [self._node(value, _joined(path, index)) for index, value in enumerate(values)]

    def _pairs(self, mapping: Mapping[Any, Any], path: str) -> list[Node]:
        """Keys and values in turn."""
        nodes = []
        for key, value in mapping.items():
            if type(key) is not str and isinstance(key, Tensor):
                raise self._refusal(path, "has a tensor as a key")
            nodes.append(key if type(key) is str else self._node(key, path))
            nodes.append(self._node(value, f"{path}.{key}" if path else str(key)))
        return nodes

    def _rare(self, value: Any, path: str) -> Node:
        kind = type(value)
        if is_sharded(value):
            return self._shard(value, path)
        if kind is np.ndarray or isinstance(value, np.generic):
            return self._array(value, path)
        if kind is bytes or kind is bytearray:
            return {kind.__name__: base64.b64encode(value).decode()}
        if kind is complex:
            return {"complex": self._items((value.real, value.imag), path)}
        if kind is range:
            return {"range": self._items((value.start, value.stop, value.step), path)}
        if kind is deque:
            return {"deque": [self._items(value, path), value.maxlen]}
        if kind is defaultdict and value.default_factory in (None, *_FACTORIES.values()):
            factory = value.default_factory and value.default_factory.__name__
            return {"defaultdict": [self._pairs(value, path), factory]}
        if kind is torch.dtype or kind is torch.device:
            return {kind.__name__: str(value)}
        if kind is PosixPath or kind is PurePosixPath:
            return {"path" if kind is PosixPath else "pure_path": str(value)}
        if isinstance(value, np.dtype) and value.kind in _NUMPY_KINDS:
            return {"numpy_dtype": value.str}
        if isinstance(value, torch.nn.UninitializedParameter | torch.nn.UninitializedBuffer):
            raise self._refusal(path, "is not initialized", "run the model once before the Run")
        if isinstance(value, Tensor) and type(value.detach()) is Tensor:
            return self._tensor(value.detach(), path)
        raise self._refusal(path, f"is a {kind.__module__}.{kind.__qualname__}")

    def _tensor(self, tensor: Tensor, path: str) -> Node:
        if tensor.layout is torch.sparse_coo:
            arrays = {"indices": tensor._indices(), "values": tensor._values()}
            return {"sparse": [self._node(arrays, path), list(tensor.shape), tensor.is_coalesced()]}
        if tensor.layout is not torch.strided or tensor.is_meta or tensor.is_nested:
            raise self._refusal(path, "is not a dense tensor with memory of its own")
        dtype, shape, strides = tensor.dtype, tensor.shape, None
        if len(shape) > 3 or not tensor.is_contiguous():  # Kernels are chosen by the layout.
            strides = torch.empty_like(tensor, device="meta").stride()
        if dtype not in DTYPE_NAMES or len(shape) > _MOST_DIMENSIONS:
            if tensor.is_quantized:
                raise self._refusal(path, "is a quantized tensor")
            tensor = bytes_of(tensor)
        key = self._keep(tensor, path)
        return {"tensor": [key, str(dtype), shape, str(tensor.device), strides]}

    def _shard(self, tensor: Any, path: str) -> Node:
        self.sharded.add(self._part)
        mesh = _mesh_name(tensor.device_mesh)
        placements = {repr(placement): placement for placement in tensor.placements}
        self.meshes[mesh] = tensor.device_mesh
        self.placements |= placements
        names = list(map(repr, tensor.placements))
        shard = self._node(local(tensor), path)
        return {"shard": [shard, mesh, names, tensor.shape, tensor.stride()]}

    def _array(self, value: Any, path: str) -> Node:
        dtype = value.dtype
        if dtype.kind not in _NUMPY_KINDS:
            raise self._refusal(path, f"has NumPy's dtype {dtype}")
        if isinstance(value, np.generic):
            boxed = np.asarray(value)
            return {"scalar": [boxed.dtype.str, base64.b64encode(boxed.tobytes()).decode()]}
        copy = np.array(value, order="C")
        if not (dtype.isnative and dtype.name in _NUMPY_DTYPES and value.ndim <= _MOST_DIMENSIONS):
            copy = copy.reshape(-1).view(np.uint8)
        return {"array": [self._keep(torch.from_numpy(copy), path), dtype.str, value.shape]}

    def _keep(self, tensor: Tensor, path: str) -> str:
        key = f"{self._part}/{path or 'value'}"
        if len(key) > _LONGEST_KEY or not (key.isascii() and key.isprintable()):
            text = "".join(letter if letter.isprintable() else "?" for letter in key)
            key = text.encode()[:_LONGEST_KEY].decode(errors="ignore")
        while key in self.tensors:
            key = f"{key.partition('#')[0]}#{len(self.tensors)}" + "'" * key.count("#")
        self.tensors[key] = tensor
        return key

    def _refusal(self, path: str, fault: str, remedy: str = "") -> TypeError:
        remedy = remedy or "have its state_dict() give tensors, arrays and plain Python values"
        subject = repr(path) if path else "its state"
        return TypeError(f"cannot store the part {self._part!r}: {subject} {fault}; {remedy}")


_NUMPY_DTYPES = {long for long, _ in DTYPES.values()}


def _joined(path: str, key: object) -> str:
    return f"{path}.{key}" if path else str(key)


def bytes_of(tensor: Tensor) -> Tensor:
    """The elements in row-major order, as bytes. They are copied only if they lie otherwise."""
    dense = tensor.detach().resolve_conj().resolve_neg().contiguous()
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)


@functools.lru_cache(maxsize=64)
def _mesh_name(mesh: Any) -> str:
    return f"{mesh.mesh.tolist()}{mesh.mesh_dim_names or ''}"


class Decoder:
    """Turns nodes into values. `stored` has their tensors, and `live` has seen this script's.

    A value owns its tensors, except those under the `borrowed` keys, which the caller only reads.
    """

    def __init__(
        self, stored: Mapping[str, Tensor], live: Encoder, borrowed: Iterable[str] = ()
    ) -> None:
        self._stored = stored
        self._live = live
        self._borrowed = set(borrowed)
        self._devices = Counter(str(tensor.device) for tensor in live.tensors.values())
        self._copies: dict[tuple[int, str, tuple[int, ...]], Tensor] = {}

    def decode(self, node: Node) -> Any:
        if isinstance(node, list):
            return [self.decode(item) for item in node]
        if not isinstance(node, dict):
            return node
        ((tag, content),) = node.items()
        if tag in _MAPPINGS:
            return _MAPPINGS[tag](self._dict(content))
        if tag in _COLLECTIONS:
            return _COLLECTIONS[tag](self.decode(content))
        if tag in _SCALARS:
            return _SCALARS[tag](content)
        if tag not in _COMPOUNDS:
            raise ValueError(f"the checkpoint holds a {tag!r}, which needs a later numd")
        return _COMPOUNDS[tag](self, *content)

    def _dict(self, pairs: list[Node]) -> dict[Any, Any]:
        values = self.decode(pairs)
        return dict(zip(values[::2], values[1::2], strict=True))

    def _versioned(self, pairs: Node, versions: Node) -> Any:
        mapping = self.decode(pairs)
        mapping._metadata = self.decode(versions)
        return mapping

    def _tensor(
        self, key: str, dtype: str, shape: list[int], device: str, strides: list[int] | None
    ) -> Tensor:
        stored, kind = self._stored[key], _TORCH_DTYPES[dtype]
        if stored.dtype == kind and list(stored.shape) == shape:
            source = stored
        elif stored.numel():
            source = stored.view(kind).view(shape)
        else:
            source = torch.empty(shape, dtype=kind, device=stored.device)
        if key in self._borrowed:
            return source
        tie = id(stored), dtype, tuple(shape)
        if tie not in self._copies:
            strides = strides or list(torch.empty(shape, device="meta").stride())
            copy = torch.empty_strided(shape, strides, dtype=kind, device=self._device(key, device))
            self._copies[tie] = copy.copy_(source)
        return self._copies[tie]

    def _device(self, key: str, saved: str) -> str:
        """A rerun may have been given another GPU, or none."""
        if saved == "cpu" or saved in self._devices:
            return saved
        if key in self._live.tensors and not self._live.tensors[key].is_cpu:
            return str(self._live.tensors[key].device)
        others = [device for device, _ in self._devices.most_common() if device != "cpu"]
        if others:
            return others[0]
        return "cuda" if saved.startswith("cuda") and torch.cuda.is_available() else "cpu"

    def _sparse(self, arrays: Node, shape: list[int], coalesced: bool) -> Tensor:
        indices, values = (array.clone() for array in self.decode(arrays).values())
        return torch.sparse_coo_tensor(
            indices,
            values,
            shape,
            device=values.device,
            is_coalesced=coalesced,
            check_invariants=True,
        )

    def _shard(
        self, shard: Node, mesh: str, placements: list[str], shape: list[int], strides: list[int]
    ) -> Tensor:
        from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

        usual = [Replicate(), Partial(), *map(Shard, range(len(shape)))]
        known = {repr(placement): placement for placement in usual} | self._live.placements
        if mesh not in self._live.meshes or not known.keys() >= set(placements):
            raise Conflict(
                f"the checkpoint has a tensor sharded as {placements} over the ranks {mesh}, and "
                "this script has none; shard the model as before, or give the run another name"
            )
        return DTensor.from_local(
            self.decode(shard),
            self._live.meshes[mesh],
            [known[name] for name in placements],
            shape=torch.Size(shape),
            stride=tuple(strides),
        )

    def _array(self, key: str, dtype: str, shape: list[int]) -> Any:
        data = bytes_of(self._stored[key]).cpu().numpy()
        return np.frombuffer(data.tobytes(), dtype).reshape(shape).copy()


_SCALARS: dict[str, Callable[[Any], Any]] = {
    "int": lambda text: int(text, 16),
    "float": float,
    "bytes": base64.b64decode,
    "bytearray": lambda text: bytearray(base64.b64decode(text)),
    "dtype": _TORCH_DTYPES.__getitem__,
    "device": torch.device,
    "path": PosixPath,
    "pure_path": PurePosixPath,
    "numpy_dtype": np.dtype,
    "scalar": lambda content: np.frombuffer(base64.b64decode(content[1]), content[0])[0],
}
_COMPOUNDS: dict[str, Callable[..., Any]] = {
    "versioned": Decoder._versioned,
    "tensor": Decoder._tensor,
    "sparse": Decoder._sparse,
    "shard": Decoder._shard,
    "array": Decoder._array,
    "complex": lambda decoder, *parts: complex(*decoder.decode(list(parts))),
    "range": lambda decoder, *bounds: range(*decoder.decode(list(bounds))),
    "deque": lambda decoder, items, most: deque(decoder.decode(items), most),
    "defaultdict": lambda decoder, pairs, factory: defaultdict(
        _FACTORIES.get(factory), decoder._dict(pairs)
    ),
}


def specs_in(node: Node) -> Iterator[tuple[str, str]]:
    """The key of each tensor and array under a node, with its dtype and shape in words."""
    if isinstance(node, list):
        for item in node:
            yield from specs_in(item)
    elif isinstance(node, dict):
        ((tag, content),) = node.items()
        if tag in ("tensor", "array"):
            dtype = content[1].removeprefix("torch.") if tag == "tensor" else np.dtype(content[1])
            yield content[0], f"{dtype} {list(content[2])}"
        elif tag == "shard":
            for key, spec in specs_in(content[0]):
                yield key, f"{spec}, a shard of {list(content[3])} as {', '.join(content[2])}"
        else:
            yield from specs_in(content)


def names_in(node: Node) -> list[str]:
    """The string keys of a mapping's node. Any other node has none."""
    if not isinstance(node, dict):
        return []
    ((tag, content),) = node.items()
    if tag == "versioned":
        return names_in(content[0])
    return [key for key in content[::2] if isinstance(key, str)] if tag in _MAPPINGS else []


def to_node(part: str, value: Any) -> Node:
    """The node of a value that holds no tensor."""
    return Encoder().encode(part, value)


def from_node(node: Node) -> Any:
    return Decoder({}, Encoder()).decode(node)
