"""The example, killed in mid-run and run again."""

import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("transformers")

EXAMPLE = Path(__file__).resolve().parents[3] / "clients/python/examples/train_gpt2.py"


@pytest.mark.large
def test_carries_on_after_a_kill(client, device, monkeypatch):
    monkeypatch.setenv("NUMD_CLIENT", client.name)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # its threads would spin against the daemon's
    command = [sys.executable, EXAMPLE, "--url", client.url, "--device", device]
    command += ["--batch", "2", "--context", "32", "--steps"]
    with subprocess.Popen([*command, "100000"], stdout=subprocess.PIPE, text=True) as first:
        lines = [first.stdout.readline() for _ in range(21)]
        first.kill()
    assert lines[0].startswith("from step 0; map")

    reached = client.optimizer("gpt2").steps
    rerun = subprocess.check_output([*command, str(reached + 2)], text=True).splitlines()
    start = int(rerun[0].split()[2].rstrip(";"))
    assert 20 <= reached <= start <= reached + 1  # a last request may still have been on its way
    assert rerun[-1].startswith(f"step {reached + 2} ")
    assert float(rerun[1].split()[-1]) < float(lines[1].split()[-1]) - 0.5
