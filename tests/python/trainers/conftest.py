"""Fixtures for the tests of numd.torch.attach."""

from contextlib import closing

import pytest

pytest.importorskip("torch")
pytest.register_assert_rewrite("launcher")

from launcher import Launcher, assert_same  # noqa: E402


@pytest.fixture(scope="module")
def launcher(request):
    """It runs the module's SCRIPT."""
    with closing(Launcher(request.module.SCRIPT)) as started:
        yield started


@pytest.fixture
def clients(start_daemon):
    """One rank's client. Its daemon ends with the test, and takes the runs with it."""
    with start_daemon().client() as client:
        yield [client]


@pytest.fixture
def live(launcher, clients, daemon, tmp_path):
    """live(**settings) runs the script to its end, each time in the same folder."""
    return lambda **settings: launcher.live(clients, tmp_path, device=daemon.backend, **settings)


@pytest.fixture
def check_kills(launcher, clients, start_daemon, daemon, tmp_path):
    """check_kills(**settings) compares a run that is killed after each step with a plain script."""

    def check(ranks=1, least_kills=4, **settings):
        team = clients + [start_daemon().client(clients[0].name) for _ in range(1, ranks)]
        settings["device"] = daemon.backend if ranks == 1 else "cpu"  # NCCL wants a GPU a rank.
        expected = launcher.live(team, tmp_path / "plain", **settings)
        results, kills = launcher.live_until_done(team, tmp_path / "killed", attach={}, **settings)
        assert kills >= least_kills
        assert results[0]["steps"] == []  # The life before was killed as its training ended.
        assert_same(results, expected)
        return expected[0]["facts"]

    return check
