"""The soak tool, briefly. It trains the tiny model, so on the CPU whatever the back end."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("transformers")

TOOL = Path(__file__).resolve().parents[2] / "bench/shared_box.py"


@pytest.mark.large
def test_clients_that_share_a_daemon_get_what_they_get_alone(daemon):
    command = [sys.executable, TOOL, "--numd", daemon.program, "--backend", "cpu"]
    command += ["--trainers", "2", "--factorizers", "1", "--seconds", "1"]
    # A sanitized daemon otherwise keeps what it has freed.
    variables = {"OMP_NUM_THREADS": "1", "ASAN_OPTIONS": "quarantine_size_mb=1"}
    done = subprocess.run(
        command, env=os.environ | variables, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "killed train-0" in done.stdout
    assert done.stdout.count(" alone\n") == 3
