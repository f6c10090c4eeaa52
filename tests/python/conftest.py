"""Fixtures that run the real daemon."""

import os
import subprocess
import sys
from contextlib import closing, suppress
from pathlib import Path

import pytest

# pytest has just put this folder on the path, where torch/ could be taken for the torch package.
# The helpers that several folders share take its place.
HERE = Path(__file__).parent
sys.path[:] = [str(HERE / "support"), *(entry for entry in sys.path if entry != str(HERE))]

from daemons import BUILD, Daemon, numd  # noqa: E402
from relay import Relay  # noqa: E402
from snapshot_files import wait_until  # noqa: E402


@pytest.fixture(scope="session")
def daemon():
    """The daemon that all tests share. A test that ends one uses start_daemon."""
    shared = Daemon()
    yield shared
    shared.stop()


@pytest.fixture
def start_daemon():
    """start_daemon(*flags) gives a Daemon that lasts for this test."""
    started = []

    def start(*flags, **settings):
        started.append(Daemon(*flags, **settings))
        return started[-1]

    yield start
    for each in started:
        each.stop()


@pytest.fixture
def keeping(start_daemon, tmp_path):
    """keeping(*flags) gives such a Daemon, whose snapshots are in tmp_path."""
    return lambda *flags: start_daemon("--state-dir", tmp_path, *flags)


def try_to_delete(optimizer):
    """An unnamed one can be collected at any moment, and a killed owner's claim lasts a moment."""
    try:
        with suppress(numd.NotFound):
            optimizer.delete()
    except numd.InUse:
        return False
    return True


@pytest.fixture
def client(daemon):
    """A client with a fresh name. What it holds is deleted after the test."""
    with daemon.client() as fresh:
        yield fresh
        wait_until(lambda: all(map(try_to_delete, fresh.optimizers())))
        for pruner in fresh.pruners():
            pruner.delete()
        for buffer in fresh.buffers():
            with suppress(numd.NotFound):
                fresh.delete(buffer)


@pytest.fixture
def numctl(client):
    """numctl(*words) runs it as `client`, and checks its exit status."""

    def run(*words, status=0):
        done = subprocess.run([*run.command, *words], capture_output=True, text=True, check=False)
        assert done.returncode == status, done.stderr
        return done

    run.command = [BUILD / "numctl", "--url", client.url, "--client", client.name]
    return run


@pytest.fixture
def relay(daemon):
    with closing(Relay(daemon)) as between:
        yield between


@pytest.fixture
def relayed(client, relay):
    """The same client as `client` from afar: through `relay`, to which it has a kept connection."""
    with numd.Client(relay.url, client=client.name, staging=False) as through:
        through.info()
        yield through


@pytest.fixture(scope="session")
def data():
    """The folder of reference data. Without it the test is skipped."""
    if not os.getenv("NUMD_TEST_DATA"):
        pytest.skip("NUMD_TEST_DATA is unset")
    return Path(os.environ["NUMD_TEST_DATA"])


def pytest_configure(config):
    config.addinivalue_line("markers", "large: left out when NUMD_TEST_SMALL is set")
    config.addinivalue_line("markers", "deploy: needs a download that only --deploy allows")


def pytest_runtest_setup(item):
    if "NUMD_TEST_SMALL" in os.environ and item.get_closest_marker("large"):
        pytest.skip("NUMD_TEST_SMALL is set")
