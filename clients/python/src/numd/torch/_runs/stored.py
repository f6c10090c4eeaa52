"""One rank of a run as the daemon stores it: the requests under /v1/runs."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from torch import Tensor

from ... import _safetensors
from ..._client import Client
from ..._errors import NotFound
from ..._http import Request, escape, target
from ..._owner import Claim
from ..._tensors import Sink


class StoredRun:
    def __init__(self, client: Client, name: str, rank: int | None) -> None:
        self.client, self.name, self.rank = client, name, rank
        self.scratch_prefix = f"runs/{name}/" if rank is None else f"runs/{name}@{rank}/"
        self._transport = client._transport
        self._path = f"/v1/runs/{escape(name)}"

    def claim(self, size: int, optimizers: list[str]) -> Claim:
        body = {"bytes": size, "optimizers": optimizers}
        return Claim(self.client, self._path, {"rank": self.rank}, body)

    def describe(self) -> dict[str, Any]:
        """It waits until a checkpoint that is under way has been copied."""
        return dict(self._transport.json(Request("GET", self._target())))

    def namesakes(self) -> list[dict[str, Any]]:
        """Every run of this name on this daemon, whatever its rank."""
        listed = self._transport.json(Request("GET", "/v1/runs"))["runs"]
        return [entry for entry in listed if (entry["name"], entry["kind"]) == (self.name, "run")]

    def delete(self, *, all_ranks: bool = False) -> None:
        with suppress(NotFound):
            self._transport.json(Request("DELETE", self._path if all_ranks else self._target()))

    def save(self, body: Sequence[memoryview], query: Mapping[str, Any]) -> dict[str, Any]:
        where = self._target("/checkpoints", **query)
        return dict(self._transport.json(Request("POST", where, body, _safetensors.MEDIA_TYPE)))

    def info(self, step: int) -> dict[str, Any]:
        where = self._target("/checkpoint", step=step, view="info")
        return dict(self._transport.json(Request("GET", where)))

    def export(self, step: int, part: str) -> dict[str, Tensor]:
        return self._tensors(Request("GET", self._target("/checkpoint", step=step, part=part)))

    def restore(self, step: int, wanted: Mapping[str, Any]) -> dict[str, Tensor]:
        return self._tensors(Request.of_json("POST", self._target("/restore", step=step), wanted))

    def _tensors(self, request: Request) -> dict[str, Tensor]:
        request.accept = _safetensors.MEDIA_TYPE
        with self._transport.open(request) as reply:
            return _safetensors.read(reply, lambda key: Sink(repr(key), device="cpu"))[0]

    def _target(self, suffix: str = "", **query: Any) -> str:
        return target(self._path + suffix, {"rank": self.rank, **query})
