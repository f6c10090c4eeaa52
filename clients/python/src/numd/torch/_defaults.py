"""The client and the name of an optimizer that is given none."""

import os
import secrets

from .._client import Client
from .._errors import Restarted

_VARIABLES = ("NUMD_URL", "NUMD_CLIENT", "NUMD_TOKEN", "NUMD_CA_FILE")

_clients: dict[tuple[str | None, ...], Client] = {}


def default_client() -> Client:
    """`Client()`, or the one that was made before for the same environment.

    The script has no handle on it with which to accept a restart, so that is done here. Older
    optimizers are not misled, since each claim remembers the instance that it was made under.
    """
    environment = tuple(map(os.environ.get, _VARIABLES))
    client = _clients.get(environment) or _clients.setdefault(environment, Client())
    try:
        client.info()
    except Restarted:
        client.accept_restart()
    return client


def random_name(algorithm: str) -> str:
    return f"{algorithm}-{secrets.token_hex(6)}"
