"""Prunes a model with a pruner in the daemon."""

import math
import secrets
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from itertools import islice
from numbers import Integral
from typing import Any

import torch
from torch import Tensor, nn

from .._client import Client
from .._errors import Error
from .._pruner import Pruner
from .._upload import TEMPORARY_SECONDS
from ._batches import cycle, default_loss

Loss = Callable[[Any, Any], Tensor]


def prune(
    model: nn.Module,
    batches: Iterable[Any],
    sparsity: float,
    *,
    loss: Loss | None = None,
    client: Client | None = None,
    params: Iterable[str | Tensor] | None = None,
    masks: Mapping[str, Tensor] | None = None,
    rounds: int = 1,
    m: int = 256,
    block: int = 128,
    damp: float = 1e-5,
    grad_topk: int = 0,
    compensated: bool = True,
    paged: bool | None = None,
    progress: bool | None = None,
) -> dict[str, Tensor]:
    """Zeroes that share of the weights in place, corrects the rest, and returns masks by name.

    Each of `rounds` takes `m` gradients of `loss(model, batch)`, in eval mode. `params` are names
    or parameters: by default the trainable ones with two dimensions or more, embeddings aside.
    `masks` are those of an earlier call, to go on from. A failure leaves the model as it was.
    """
    if not 0 <= sparsity <= 1:
        raise ValueError(f"sparsity must be from 0 to 1, not {sparsity}")
    for name, count in (("rounds", rounds), ("m", m)):
        if not isinstance(count, Integral) or count < 1:
            raise ValueError(f"{name} must be a whole number from 1, not {count!r}")
    chosen = _Flattened(_choose(model, params))
    mask = chosen.mask_from(masks or {})
    settings = {"block": block, "damp": damp, "grad_topk": grad_topk, "compensated": compensated}
    supply = cycle(batches, rounds * m)

    from tqdm import tqdm  # here, so that training needs only torch and NumPy

    with ExitStack() as stack:
        client = client or stack.enter_context(Client())
        hidden = None if progress is None else not progress  # tqdm's None shows it at a terminal
        bar = stack.enter_context(tqdm(total=rounds * (m + 1), disable=hidden, dynamic_ncols=True))
        stack.enter_context(_evaluating(model))
        stack.enter_context(chosen.undone_on_failure())
        gone = chosen.size - int(mask.count_nonzero())
        chosen.zero_outside(mask)
        for number, aim in enumerate(_schedule(gone / chosen.size, sparsity, rounds), 1):
            with _pruner(client, chosen.size, m, mask=mask, paged=paged, **settings) as pruner:
                bar.set_description(f"round {number} of {rounds}: gradients")
                for batch in islice(supply, m):
                    pruner.add(chosen.gradient(loss or default_loss, model, batch))
                    bar.update()
                bar.set_description(f"round {number} of {rounds}: pruning to {aim:.1%}")
                pruned = pruner.prune(chosen.weights(), aim)
            chosen.assign(torch.as_tensor(pruned.weights))
            mask = torch.as_tensor(pruned.mask)
            bar.update()
        return {name: part.to(param.device, copy=True) for name, param, part in chosen.split(mask)}


def _schedule(start: float, end: float, rounds: int) -> list[float]:
    """Every round keeps the same share of the weights that it finds."""
    if end <= start:
        return [end] * rounds
    kept = (1 - end) / (1 - start)
    return [1 - (1 - start) * math.pow(kept, r / rounds) for r in range(1, rounds)] + [end]


def _choose(model: nn.Module, params: Iterable[str | Tensor] | None) -> dict[str, Tensor]:
    """In the model's order, and with tied parameters once."""
    if params is None:
        tables = (nn.Embedding, nn.EmbeddingBag)
        spared = {id(module.weight) for module in model.modules() if isinstance(module, tables)}
        params = [
            p for p in model.parameters() if p.ndim > 1 and p.requires_grad and id(p) not in spared
        ]
    elif isinstance(params, str | Tensor):
        params = [params]
    by_name = dict(model.named_parameters(remove_duplicate=False))
    known = {id(param) for param in by_name.values()}
    wanted = set()
    for each in params:
        identity = id(by_name.get(each) if isinstance(each, str) else each)
        if identity not in known:
            label = repr(each) if isinstance(each, str) else f"a {type(each).__name__}"
            raise ValueError(f"params holds {label}, which is not a parameter of the model")
        wanted.add(identity)
    chosen: dict[str, Tensor] = {n: p for n, p in model.named_parameters() if id(p) in wanted}
    for name, param in chosen.items():
        if not (param.requires_grad and param.is_floating_point()):
            raise ValueError(f"{name!r} is not a real parameter that requires a gradient")
    if not any(param.numel() for param in chosen.values()):
        raise ValueError("there are no weights to prune; name some with params=")
    return chosen


@contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    """Dropout would blur the gradients, and batch norm would change its statistics."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    # cuDNN's recurrent layers have no backward pass in eval mode, so they train without dropout.
    rates = {module: module.dropout for module, _ in modes if isinstance(module, nn.RNNBase)}
    for layer in rates:
        layer.training, layer.dropout = True, 0.0
    try:
        with torch.enable_grad():
            yield
    finally:
        for module, training in modes:
            module.training = training
        for layer, rate in rates.items():
            layer.dropout = rate


@contextmanager
def _pruner(client: Client, size: int, m: int, **settings: Any) -> Iterator[Pruner]:
    name = f"torch-{secrets.token_hex(8)}"
    try:
        # The ttl is for a process that is killed, and so never gets to delete it.
        yield client.define_pruner(name, size, m, ttl=TEMPORARY_SECONDS, **settings)
    finally:
        # By name, since it may exist although its definition's reply never came.
        with suppress(Error):
            client.pruner(name).delete()


class _Flattened:
    """Parameters as one vector on the host. They are only written in place, so mappings hold."""

    def __init__(self, params: Mapping[str, Tensor]) -> None:
        self._params = params
        self._sizes = [param.numel() for param in params.values()]
        self.size = sum(self._sizes)

    def split(self, vector: Tensor) -> Iterator[tuple[str, Tensor, Tensor]]:
        parts = vector.split(self._sizes)  # type: ignore[no-untyped-call]
        for (name, param), part in zip(self._params.items(), parts, strict=True):
            yield name, param, part.view(param.shape)

    def _join(self, tensors: Mapping[str, Tensor | None], dtype: torch.dtype, fill: int) -> Tensor:
        vector = torch.empty(self.size, dtype=dtype, device="cpu")
        for name, _, part in self.split(vector):
            tensor = tensors.get(name)
            if tensor is None:
                part.fill_(fill)
            else:
                part.copy_(tensor.detach().to_dense())
        return vector

    def weights(self) -> Tensor:
        wide = any(param.dtype == torch.float64 for param in self._params.values())
        return self._join(self._params, torch.float64 if wide else torch.float32, 0)

    def mask_from(self, masks: Mapping[str, Tensor]) -> Tensor:
        for name, mask in masks.items():
            if name not in self._params or mask.shape != self._params[name].shape:
                raise ValueError(f"the mask {name!r} fits none of the parameters to be pruned")
        return self._join(masks, torch.bool, 1)

    def gradient(self, loss: Loss, model: nn.Module, batch: Any) -> Tensor:
        value = loss(model, batch)
        if not isinstance(value, Tensor) or value.numel() != 1:
            raise TypeError("loss(model, batch) must give a tensor with one element")
        grads = torch.autograd.grad(value, list(self._params.values()), allow_unused=True)
        return self._join(dict(zip(self._params, grads, strict=True)), torch.float32, 0)

    def assign(self, vector: Tensor) -> None:
        for _, param, part in self.split(vector):
            param.detach().copy_(part)

    def zero_outside(self, mask: Tensor) -> None:
        for _, param, part in self.split(mask):
            param.detach().masked_fill_(~part.to(param.device), 0)

    @contextmanager
    def undone_on_failure(self) -> Iterator[None]:
        original = self.weights()
        try:
            yield
        except BaseException:
            self.assign(original)
            raise
