"""Other people's programs, for the tests that hold numd against them."""

import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from daemons import BUILD, PATIENCE_SECONDS, ROOT

UNPACKED = ROOT / "build/tools/usr"  # by scripts/test


def before(variable, *folders):
    return os.pathsep.join(filter(None, [*map(str, folders), os.getenv(variable)]))


ENVIRONMENT = os.environ | {
    "PATH": before(
        "PATH", BUILD.resolve(), Path(sys.executable).parent, UNPACKED / "bin", UNPACKED / "sbin"
    )
    + ":/usr/sbin",
    "LD_LIBRARY_PATH": before("LD_LIBRARY_PATH", *UNPACKED.glob("lib/*-linux-gnu")),
}


def find(program):
    return shutil.which(program, path=ENVIRONMENT["PATH"])


def needs(*programs):
    """Marks a test, which is skipped without them."""
    missing = [program for program in programs if not find(program)]
    return pytest.mark.skipif(bool(missing), reason=f"needs {' and '.join(missing)}")


def run(*command, status=0, variables=None, **options):
    """All that it prints. It must end with that status."""
    done = subprocess.run(
        command,
        env=ENVIRONMENT | (variables or {}),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=PATIENCE_SECONDS,
        check=False,
        **options,
    )
    assert done.returncode == status, done.stdout
    return done.stdout


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as placeholder:
        return placeholder.getsockname()[1]
