"""From a model's batches to losses."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional


def cycle(batches: Iterable[Any], needed: int) -> Iterator[Any]:
    """Gives `needed` batches, starting over as often as that takes."""
    given = 0
    while True:
        before = given
        for batch in batches:
            yield batch
            given += 1
            if given == needed:
                return
        if given == before:
            raise ValueError(
                f"the batches ran out after {given} of the {needed} that are needed; pass a list "
                "or a DataLoader, which can start over, or lower m or rounds"
            )


def default_loss(model: nn.Module, batch: Any) -> Tensor:
    """The model's own loss, or else the cross-entropy of a pair of inputs and class labels."""
    device = next(model.parameters()).device
    if isinstance(batch, Mapping):
        output = model(**{key: _moved(value, device) for key, value in batch.items()})
    elif isinstance(batch, tuple | list) and len(batch) == 2 and _is_labels(batch[1]):
        output = model(_moved(batch[0], device))
        logits = getattr(output, "logits", output)
        if isinstance(logits, Tensor) and logits.ndim == batch[1].ndim + 1:
            return _cross_entropy(logits, batch[1].to(logits.device, torch.long))
    elif isinstance(batch, Tensor):
        output = model(batch.to(device))
    else:
        output = None
    own = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", output)
    if isinstance(own, Tensor) and own.numel() == 1:
        return own
    raise TypeError(
        f"cannot tell how a batch that is a {type(batch).__name__} gives a loss; include labels "
        "in it, or pass loss=lambda model, batch: ..."
    )


def _cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    """Images have their classes second, and sequences have them last."""
    if labels.ndim > 1 and logits.shape[:-1] == labels.shape:
        if logits.shape[2:] == labels.shape[1:]:
            raise TypeError(
                f"cannot tell which dimension of logits of shape {list(logits.shape)} has the "
                "classes; pass loss=lambda model, batch: ..."
            )
        logits = logits.movedim(-1, 1)
    return functional.cross_entropy(logits, labels)


def _is_labels(value: object) -> bool:
    return isinstance(value, Tensor) and not value.is_floating_point()


def _moved(value: Any, device: torch.device) -> Any:
    return value.to(device) if isinstance(value, Tensor) else value
