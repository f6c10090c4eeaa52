"""A call that fits its quota by any route succeeds every time, whichever route is tried first."""

import subprocess

import numd
import numpy as np
import pytest
from daemons import BUILD

pytestmark = pytest.mark.large

REPEATS = 4


@pytest.fixture(params=["staged", "sent"])
def tight(request, start_daemon, monkeypatch):
    """A client with a quota of 32 MiB."""
    monkeypatch.setenv("NUMD_STAGING", str(int(request.param == "staged")))
    with start_daemon("--memory", "32MiB").client() as client:
        yield client


def by_python(client, a, _):
    return client.cholesky(a)


def by_numctl(client, a, folder):
    np.save(folder / "a.npy", a)
    command = [BUILD / "numctl", "--url", client.url, "--client", client.name, "cholesky"]
    subprocess.run([*command, "a.npy", "-o", "l.npy"], cwd=folder, check=True, capture_output=True)
    return np.load(folder / "l.npy")


def diagonal(shape):
    return np.eye(shape[-1]) * np.random.default_rng(0).uniform(1, 2, (*shape[:-1], 1))


@pytest.mark.parametrize("factor", [by_python, by_numctl])
@pytest.mark.parametrize(
    "shape",
    [(1500, 1500), (1200, 64, 64), (6000, 64, 64)],
    ids=["only in place", "only in slices", "only in a few slices at once"],
)
def test_a_call_that_can_fit_does(tight, factor, shape, tmp_path):
    a = diagonal(shape)
    for _ in range(REPEATS):
        assert np.abs(factor(tight, a, tmp_path) - np.sqrt(a)).max() < 1e-14
    assert tight.buffers() == []


def test_a_program_that_fits_only_in_place_does(tight):
    a = diagonal((1500, 1500))
    program = tight.program()
    factor = program.cholesky(a)
    for _ in range(REPEATS):
        assert np.abs(program.run(factor) - np.sqrt(a)).max() < 1e-14


def test_a_call_that_cannot_fit_is_refused(tight):
    with pytest.raises(numd.QuotaExceeded):
        tight.cholesky(diagonal((2100, 2100)))
    assert tight.buffers() == []
