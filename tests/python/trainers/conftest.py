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
    """check_kills(**settings) compares a run that is killed after each step with a plain script.

    Twice, the daemons of all ranks but the first are killed too.
    """

    def check(ranks=1, least_kills=4, **settings):
        others = [start_daemon("--state-dir", tmp_path / f"state{r}") for r in range(1, ranks)]
        team = clients + [other.client(clients[0].name) for other in others]

        def after_kill(life):
            for other in others if life in (1, 4) else ():
                other.kill()
                other.start()

        settings["device"] = daemon.backend if ranks == 1 else "cpu"  # NCCL wants a GPU a rank.
        expected = launcher.live(team, tmp_path / "plain", **settings)
        results, kills = launcher.live_until_done(
            team, tmp_path / "killed", after_kill, attach={}, **settings
        )
        assert kills >= least_kills
        assert results[0]["steps"] == []  # The life before was killed as its training ended.
        assert_same(results, expected)
        return expected[0]["facts"]

    return check
