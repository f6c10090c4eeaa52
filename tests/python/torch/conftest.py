"""Fixtures for numd.torch. Tensors are on the GPU when the daemon is."""

import pytest

torch = pytest.importorskip("torch")
pytest.register_assert_rewrite("twins")

from elsewhere import Elsewhere  # noqa: E402
from twins import Twins  # noqa: E402


@pytest.fixture(autouse=True, scope="session")
def exact_arithmetic():
    torch.backends.cudnn.allow_tf32 = False


@pytest.fixture
def device(daemon):
    return daemon.backend


@pytest.fixture(params=["map", "send"])
def options(request, client):
    """numd's keyword arguments, for each transport."""
    return {"client": client, "name": "run", "transport": request.param}


@pytest.fixture
def twins(options, device):
    """twins("AdamW", lr=...) gives one model under torch.optim and its copy under numd."""
    return lambda *arguments, **keywords: Twins(device, options, *arguments, **keywords)


@pytest.fixture
def elsewhere():
    """elsewhere(script, *arguments) gives an Elsewhere that lasts for this test."""
    started = []

    def start(script, *arguments):
        started.append(Elsewhere(script, *arguments))
        return started[-1]

    yield start
    for each in started:
        each.kill()
