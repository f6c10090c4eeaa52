"""Gives a training framework's trainer a whole run."""

from collections.abc import Mapping
from typing import Any

from ..._client import Client
from .attachment import Attachment
from .hugging_face import HuggingFace
from .lightning import Lightning

# A trainer is known by its classes' names, so that neither framework need be imported.
_TRAINERS: dict[str, type[Attachment]] = {
    "transformers.trainer.Trainer": HuggingFace,
    "lightning.pytorch.trainer.trainer.Trainer": Lightning,
    "pytorch_lightning.trainer.trainer.Trainer": Lightning,
}


def attach(
    trainer: Any,
    name: str,
    parts: Mapping[str, Any] | None = None,
    *,
    client: Client | None = None,
    config: Any = None,
    every: int | None = None,
    resume: bool | None = None,
    from_step: int | None = None,
) -> Attachment:
    """Makes Hugging Face's `trainer.train()`, or Lightning's `trainer.fit()`, a `Run`.

    The run holds the model, the optimizers, the schedulers, the callbacks' state and the place in
    the data, and any further `parts`. The keywords are those of `Run`. The run is opened when
    training starts, and from then on it is the `run` of what this returns.
    """
    for kind in type(trainer).__mro__:
        if attachment := _TRAINERS.get(f"{kind.__module__}.{kind.__name__}"):
            if getattr(trainer, "_numd_attached", False):
                raise ValueError("this trainer has a run already; make a trainer for each run")
            options = {"client": client, "every": every, "resume": resume, "from_step": from_step}
            attached = attachment(trainer, name, dict(parts or {}), config, options)
            trainer._numd_attached = True
            return attached
    raise TypeError(
        f"attach takes the Trainer of transformers or of Lightning, not {type(trainer).__name__}; "
        "for a loop of your own, use numd.torch.Run"
    )
