"""The digits benchmark, with one seed."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("sklearn")

BENCHMARK = Path(__file__).resolve().parents[2] / "bench/digits.py"


@pytest.mark.large
def test_all_learn_and_the_pruner_beats_magnitude(daemon):
    """One seed can miss the benchmark's margin of a point by chance, so this allows 2.5."""
    command = [sys.executable, BENCHMARK, "--seeds", "1", "--backend", daemon.backend]
    run = subprocess.run([*command, "--numd", daemon.program], stdout=subprocess.PIPE, text=True)
    lines = re.findall(r"^(\w+) .* ([\d.]+)  \(", run.stdout, re.MULTILINE)
    accuracy = {name: float(percent) for name, percent in lines}
    assert accuracy, f"the benchmark printed no result, and exited with {run.returncode}"
    behind = max(accuracy["AdamW"] - accuracy[name] for name in ("MicroAdam", "MFAC", "SparseMFAC"))
    assert accuracy["AdamW"] > 95 and behind < 2.5
    assert accuracy["prune"] > accuracy["magnitude"]
    assert run.returncode == (behind > 1)
