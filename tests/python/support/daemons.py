"""The real daemon as a process. The NUMD_TEST_* variables are those of tests/support.

Importing this puts the client's source on the path.
"""

import os
import re
import secrets
import select
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[3]
SOURCE = ROOT / "clients/python/src"
sys.path.insert(0, str(SOURCE))
# For the scripts that tests start.
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(SOURCE), os.getenv("PYTHONPATH")]))

import numd  # noqa: E402

BUILD = Path(os.getenv("NUMD_TEST_BUILD") or ROOT / "build")
BACKEND = os.getenv("NUMD_TEST_BACKEND") or "cpu"
WRAPPER = os.getenv("NUMD_TEST_WRAPPER", "").split()
PATIENCE_SECONDS = 120

# No test may reach a daemon of the user's, or take on its settings.
for variable in [name for name in os.environ if name.startswith("NUMD_")]:
    if not variable.startswith("NUMD_TEST_"):
        del os.environ[variable]
# Nor may one keep its state in the user's home.
STATE_HOME = tempfile.TemporaryDirectory(prefix="numd-state-")
os.environ["XDG_STATE_HOME"] = STATE_HOME.name
# With numd's usual 32 hardware queues each, the daemons of parallel tests would take all that a
# card has, and each would take seconds to start.
os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "4"
# Most tests make small calls, and on a card they are there to test its kernels.
if BACKEND == "cuda":
    os.environ["NUMD_MAX_HOST_CALL"] = "0"


def innermost(pid):
    """A wrapper may not pass signals on, so they go to the last of its line of first children."""
    listing = Path(f"/proc/{pid}/task/{pid}/children")
    children = listing.read_text().split() if listing.exists() else []
    return innermost(int(children[0])) if children else pid


class Daemon:
    """A numd process. Once started, it keeps its address through restarts.

    Unless it is `bare`, it keeps no state where its flags name no folder.
    """

    def __init__(self, *flags, program="numd", bare=False, launcher=(), stderr=None):
        self.flags = flags if bare else ("--state-dir", "none", *flags)
        self.launcher, self.stderr = launcher, stderr
        self.backend = BACKEND
        self.program = BUILD / program
        self.url = None
        self.process = None
        self.start()

    def start(self):
        command = [*self.launcher, *WRAPPER, self.program]
        command += ["--listen", "127.0.0.1:0", "--backend", BACKEND, *self.flags]
        if self.url:
            command += ["--listen", self.url.removeprefix("http://")]
        self.process = subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=self.stderr, bufsize=0
        )
        while select.select([self.process.stdout], [], [], PATIENCE_SECONDS)[0]:
            line = self.process.stdout.readline().decode()
            if line.startswith("numd listening on "):
                self.url = line.split()[3]
                return
            if not line:
                break
        pytest.fail(f"numd did not start (exit status {self._end(signal.SIGKILL)})")

    @property
    def pid(self):
        return innermost(self.process.pid)

    def stop(self, expected=0):
        """Ends it in good order, which is when sanitizers report."""
        if self.process:
            status = self._end(signal.SIGTERM)
            assert status == expected, f"numd exited with {status}"

    def kill(self):
        self._end(signal.SIGKILL)

    def terminate(self):
        """Sends SIGTERM, and does not wait."""
        os.kill(self.pid, signal.SIGTERM)

    def memory(self, field="VmRSS"):
        """A figure of /proc/PID/status, in bytes."""
        status = Path(f"/proc/{self.pid}/status").read_text()
        return int(re.search(rf"{field}:\s+(\d+) kB", status)[1]) << 10

    def wait(self, seconds):
        """Its exit status, once it has ended by itself."""
        self.process.wait(seconds)
        with self.process as ended:
            self.process = None
            return ended.returncode

    def restart(self):
        self.stop()
        self.start()

    def client(self, name=None, **settings):
        """A client with a fresh name, unless one is given."""
        return numd.Client(self.url, client=name or f"test-{secrets.token_hex(6)}", **settings)

    def _end(self, how):
        process, self.process = self.process, None
        with process:
            os.kill(innermost(process.pid), how)
            try:
                return process.wait(PATIENCE_SECONDS)
            finally:
                process.kill()
