"""Gets a checkpoint's tensors to the daemon and back, each by the cheapest safe way.

The daemon copies in the background, and cannot see a write through a mapping. So whatever the
trainer can write is first copied to the scratch buffer, or is sent, or else the trainer waits.
"""

import json
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ... import _safetensors
from ..._tensors import to_host
from .._optimizer import Optimizer
from .record import compact
from .scratch import NoRoom, Scratch, synchronize
from .stored import StoredRun
from .tree import DTYPE_NAMES, local, place_of

_DTYPES = {name: dtype for dtype, name in DTYPE_NAMES.items()}


@dataclass
class _Plan:
    """How tensors of one layout travel. Making it takes longer than following it."""

    layout: object
    sent: list[str]
    sources: str
    device: torch.device | None = None
    batches: list[tuple[list[Tensor], list[str]]] = field(default_factory=list)
    """Views of the scratch buffer and the keys that go there, in lists that torch can fuse."""


class Transfer:
    def __init__(self, stored: StoredRun, optimizers: Mapping[str, Optimizer]) -> None:
        self._stored = stored
        self._optimizers = optimizers
        transports = {optimizer.transport for optimizer in optimizers.values()}
        self._scratch = Scratch(
            stored.client, stored.scratch_prefix, enabled=transports != {"send"}
        )
        self._plan: _Plan | None = None

    def free(self) -> None:
        self._plan = None
        self._scratch.free()

    def forget(self) -> None:
        self._plan = None
        self._scratch.forget()

    def save(
        self,
        tensors: Mapping[str, Tensor],
        held: Mapping[str, list[int]],
        metadata: Callable[[], dict[str, str]],
        query: Mapping[str, Any],
    ) -> dict[str, Any]:
        """The last checkpoint must have been copied. Returns the run's description.

        The request, `metadata` included, is written while the device copies to the scratch buffer.
        """
        places: dict[str, tuple[Any, ...]] = {}
        aliases: dict[str, str] = {}
        first: dict[tuple[Any, ...], str] = {}
        for key, tensor in tensors.items():
            place = place_of(tensor)
            if (original := first.setdefault(place, key)) is not key and tensor.numel():
                aliases[key] = original
            else:
                places[key] = place
        try:
            plan = self._staging_plan(tensors, places)
        except NoRoom:
            buffers = self._buffers(places, ("map", "send"))
            sources = {key: {"buffer": name} for key, name in buffers.items()}
            plan = _Plan(None, [key for key in places if key not in buffers], compact(sources))
            query = {**query, "wait": True}
        for views, keys in plan.batches:
            torch._foreach_copy_(views, [tensors[key] for key in keys])
        sources_text = f'{{"tensors":{plan.sources},"optimizers":{compact(self._sources(held))}}}'
        body = _safetensors.encode(
            {key: to_host(tensors[key]) for key in plan.sent},
            metadata() | {"aliases": compact(aliases), "sources": sources_text},
        )
        if plan.device:
            synchronize(plan.device)
        return self._stored.save(body, query)

    def _staging_plan(
        self, tensors: Mapping[str, Tensor], places: Mapping[str, tuple[Any, ...]]
    ) -> _Plan:
        buffers = self._buffers(places, ("send",))
        layout = buffers, [(key, place[1:]) for key, place in places.items()]
        if self._plan and self._plan.layout == layout:
            return self._plan
        self._plan = None
        rest = {key: tensors[key] for key in places if key not in buffers}
        device = self._scratch.device_among(rest.values())
        staged = {key: t for key, t in rest.items() if t.device == device and t.numel()}
        sources: dict[str, Any] = {key: {"buffer": name} for key, name in buffers.items()}
        batches: dict[object, tuple[list[Tensor], list[str]]] = defaultdict(lambda: ([], []))
        if device and staged:
            slots = self._scratch.lay_out(device, [(t.dtype, t.shape) for t in staged.values()])
            for (key, tensor), (offset, view) in zip(staged.items(), slots, strict=True):
                spec = {"dtype": DTYPE_NAMES[tensor.dtype], "shape": tensor.shape}
                sources[key] = {"buffer": self._scratch.name, "offset": offset, **spec}
                views, keys = batches[tensor.dtype, tensor.stride() == view.stride()]
                views.append(view)
                keys.append(key)
        sent = [key for key in rest if key not in staged]
        self._plan = _Plan(layout, sent, compact(sources), device, list(batches.values()))
        return self._plan

    def _buffers(
        self, places: Mapping[str, tuple[Any, ...]], transports: Collection[str]
    ) -> dict[str, str]:
        """The buffers of the weights that the daemon has, by key."""
        names = {
            place_of(local(param)): name
            for optimizer in self._optimizers.values()
            if optimizer.transport in transports
            for param, name in optimizer._weight_buffers().items()
        }
        return {key: names[at] for key, at in places.items() if at in names} if names else {}

    def _sources(self, held: Mapping[str, list[int]]) -> dict[str, Any]:
        return {
            part: {"name": self._optimizers[part].name, "keys": [f"state.{p}" for p in positions]}
            for part, positions in held.items()
        }

    @contextmanager
    def fetched(
        self, info: Mapping[str, Any], keys: Collection[str], like: Collection[Tensor]
    ) -> Iterator[dict[str, Tensor]]:
        """Those tensors of a checkpoint, for use within the block. `like` are the script's own."""
        aliases = json.loads(info["metadata"].get("aliases", "{}"))
        originals = {key: aliases.get(key, key) for key in keys}
        specs = {
            key: (_DTYPES[entry["dtype"].lower()], torch.Size(entry["shape"]))
            for key in originals.values()
            if (entry := info["tensors"][key])
        }
        self.free()
        tensors: dict[str, Tensor] = {}
        wanted: dict[str, Any] = {}
        try:
            with suppress(NoRoom):
                staged = {key: spec for key, spec in specs.items() if spec[1].numel()}
                if staged and (device := self._scratch.device_among(like)):
                    slots = self._scratch.lay_out(device, list(staged.values()))
                    for key, (offset, view) in zip(staged, slots, strict=True):
                        wanted[key] = {"buffer": self._scratch.name, "offset": offset}
                        tensors[key] = view
            returned = [key for key in specs if key not in wanted]
            tensors |= self._stored.restore(info["step"], {"tensors": wanted, "return": returned})
            yield {key: tensors[original] for key, original in originals.items()}
        finally:
            for device in {tensor.device for tensor in tensors.values()}:
                synchronize(device)
            self.free()

    def restore_optimizers(self, step: int, held: Mapping[str, list[int]]) -> None:
        for part, positions in held.items():
            self._optimizers[part]._expect_restore(positions)
        if held:
            self._stored.restore(step, {"optimizers": self._sources(held)})
        for part in held:
            self._optimizers[part]._restored()
