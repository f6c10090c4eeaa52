"""Debian has three builds of OpenBLAS under one name, and each treats threads in its own way."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from daemons import BACKEND, ROOT

pytestmark = pytest.mark.skipif(BACKEND != "cpu", reason="only the CPU back end uses OpenBLAS")

CALLERS, CALLS = 3, 12


@pytest.fixture(params=["pthread", "openmp", "serial"])
def start_on_build(request, start_daemon, monkeypatch):
    """start_on_build(threads) gives a Daemon that has loaded one of the builds."""
    pattern = f"usr/lib/*/openblas-{request.param}"
    # scripts/test unpacks the builds that the system would not choose.
    folders = [*(ROOT / "build/tools").glob(pattern), *Path("/").glob(pattern)]
    if not folders:
        pytest.skip(f"needs libopenblas0-{request.param}")
    monkeypatch.setenv("LD_LIBRARY_PATH", str(folders[0]), prepend=":")

    def start(threads):
        monkeypatch.setenv("OMP_NUM_THREADS", str(threads))
        daemon = start_daemon()
        assert str(folders[0].resolve()) in Path(f"/proc/{daemon.pid}/maps").read_text()
        return daemon

    return start


def test_results_depend_on_neither_threads_nor_load(start_on_build):
    random = np.random.default_rng(0)
    root, b = random.standard_normal((2, 900, 900), np.float32)
    a = root @ root.T + 900 * np.eye(900, dtype=np.float32)

    def compute(daemon):
        with daemon.client() as client:
            factor = client.cholesky(a)
            return factor, client.cholesky_solve(factor, b)

    factor, x = compute(start_on_build(threads=1))
    np.testing.assert_allclose(a @ x, b, atol=1e-3)
    with ThreadPoolExecutor(CALLERS) as callers:
        results = list(callers.map(compute, [start_on_build(threads=4)] * CALLS))
    assert sum(not np.array_equal(factor, other) for other, _ in results) == 0
    assert sum(not np.array_equal(x, other) for _, other in results) == 0
