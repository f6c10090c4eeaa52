"""Chooses between mapping and sending."""

import logging
from functools import partial

import torch

from .._client import Client
from .._errors import Conflict, OutOfMemory, QuotaExceeded
from ._holdings import with_room
from ._links import Link, MappedLink
from ._mapper import Mapper
from ._sent_link import SentLink

_log = logging.getLogger("numd")


def _mapped_link(client: Client, probe: str, device: torch.device) -> MappedLink:
    """Whatever prevents mapping, but may leave sending possible, is an OSError."""
    mapper = Mapper(client, device)
    try:
        with_room(partial(mapper.probe, probe))
    except (Conflict, OutOfMemory, QuotaExceeded) as refusal:
        # Either the device cannot map, or there is no room for a slab, which dwarfs a small model.
        raise OSError(f"numd refuses a mappable buffer: {refusal}") from refusal
    return MappedLink(client, mapper)


def choose_link(
    client: Client, prefix: str, suffix: str, wanted: str, devices: set[torch.device]
) -> Link:
    """A link for parameters on these devices, and one line in the log about it.

    `suffix` keeps its names apart from other workers'.
    """
    link: Link
    try:
        if wanted == "send":
            link = SentLink(client, "transport='send' asks for it")
        elif len(devices) > 1:
            raise OSError(f"the parameters are spread over {', '.join(sorted(map(str, devices)))}")
        else:
            link = _mapped_link(client, f"{prefix}.probe{suffix}", *devices)
    except OSError as obstacle:
        if isinstance(obstacle, ConnectionError):  # of HTTP, over which nothing can be sent either
            raise
        if wanted == "map":
            raise RuntimeError(f"transport='map' is not possible: {obstacle}") from obstacle
        link = SentLink(client, str(obstacle))
    level = logging.WARNING if link.transport == "send" and wanted == "auto" else logging.INFO
    _log.log(
        level, "%s: %ss weights and gradients, as %s", prefix[:-1], link.transport, link.reason
    )
    return link
