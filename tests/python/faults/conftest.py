import os
from contextlib import ExitStack, closing
from unittest import mock

import pytest
from faulty import Rig


@pytest.fixture
def start_faulty(start_daemon):
    """As start_daemon, with hooks. Keywords are NUMD_TEST_* variables."""

    def start(*flags, **variables):
        environment = {f"NUMD_TEST_{name.upper()}": str(value) for name, value in variables.items()}
        # Their usual status, 1, would pass for the daemon's own.
        for sanitizer in ("ASAN_OPTIONS", "UBSAN_OPTIONS"):
            environment[sanitizer] = os.getenv(sanitizer, "") + ":exitcode=99"
        with mock.patch.dict(os.environ, environment):
            return start_daemon(*flags, program="tests/numd-faulty")

    return start


@pytest.fixture
def start_rig(start_faulty, tmp_path):
    """A Rig whose daemon keeps its snapshots in that folder of the test's."""
    with ExitStack() as rigs:

        def start(folder="state", *flags, **variables):
            flags = ["--state-dir", tmp_path / folder, "--max-clients", "4", *flags]
            daemon = start_faulty(*flags, **variables)
            return rigs.enter_context(closing(Rig(daemon, tmp_path / folder)))

        yield start
