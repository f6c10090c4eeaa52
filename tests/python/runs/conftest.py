"""Fixtures for numd.torch.Run. Tensors are on the GPU when the daemon is."""

from contextlib import suppress

import numd
import pytest

torch = pytest.importorskip("torch")
pytest.register_assert_rewrite("run_scripts")

from run_processes import Processes  # noqa: E402
from run_scripts import Script, listed_runs, remove_run  # noqa: E402


@pytest.fixture
def device(daemon):
    return daemon.backend


@pytest.fixture
def client(daemon):
    """A client with a fresh name, whose runs are removed after the test."""
    with daemon.client() as fresh:
        yield fresh
        for name in {run["name"] for run in listed_runs(fresh)}:
            with suppress(numd.NotFound):  # An unnamed optimizer may just have been collected.
                remove_run(fresh, name)


@pytest.fixture
def script(client, device):
    """script(lr=...) gives a small model, optimizer and scheduler, as a rerun makes them."""
    return lambda **settings: Script(**{"client": client, "device": device, **settings})


@pytest.fixture
def processes():
    """They have one thread each, and so has the test, since torch rounds by the thread count."""
    threads, started = torch.get_num_threads(), Processes()
    torch.set_num_threads(1)
    yield started
    started.kill()
    torch.set_num_threads(threads)
