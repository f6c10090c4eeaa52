"""Follows a page of the manual as a user would, in the current folder.

| Block   | What is done with it                                                     |
| ------- | ------------------------------------------------------------------------ |
| sh      | Run by bash. Every command must succeed.                                 |
| console | The same for its lines after "$ ". The others are what those must print. |
| python  | Run in this process, with the names that earlier blocks left.            |
| c       | Compiled with libnumd, and run.                                          |
| text    | What the block before it must have printed.                              |

A line that starts numd replaces the page's daemon, and the rest goes on once that one is ready.
"""

import io
import os
import re
import select
import shlex
import signal
import subprocess
from contextlib import redirect_stdout, suppress
from pathlib import Path

from daemons import BACKEND, BUILD, PATIENCE_SECONDS, ROOT, WRAPPER, Daemon, numd
from manual_blocks import is_as_shown, split_session

STARTS_NUMD = re.compile(r"^((?:build/)?numd(?: (?:.*\\\n)*.*)?)\n", re.MULTILINE)


class TypedDaemon(Daemon):
    """Started by a command line, of which only the address and the back end are overruled."""

    def __init__(self, line, port):
        self.line, self.port = line, port
        super().__init__()

    def start(self):
        command = [
            *WRAPPER,
            *shlex.split(self.line.replace("\\\n", "").rstrip(" &"), comments=True),
        ]
        command += ["--listen", f"127.0.0.1:{self.port}", "--backend", BACKEND]
        self.process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
        has_spoken = select.select([self.process.stdout], [], [], PATIENCE_SECONDS)[0]
        self.ready_line = self.process.stdout.readline() if has_spoken else ""
        if not self.ready_line:
            raise AssertionError(f"{self.line} did not start ({self._end(signal.SIGKILL)})")
        self.url = self.ready_line.split()[3]
        self.port = int(self.url.rpartition(":")[2])


class Reader:
    """`names` are the Python blocks' variables, and `swaps` maps a page's words to ours."""

    def __init__(self, blocks, monkeypatch):
        self.unread = list(blocks)
        self.names = {}
        self.swaps = {}
        self.printed = ""

        Path("build").symlink_to(BUILD)
        # Otherwise curl succeeds whatever the reply, and draws a meter when it has no terminal.
        Path(".curlrc").write_text("fail-with-body\nsilent\n")
        monkeypatch.setenv("CURL_HOME", os.getcwd())
        monkeypatch.setenv("XDG_STATE_HOME", os.path.abspath(".state"))
        monkeypatch.setenv("no_proxy", "*")
        monkeypatch.setenv("PATH", str(BUILD), prepend=os.pathsep)
        self.daemon = TypedDaemon("numd", port=0)
        monkeypatch.setenv("NUMD_URL", self.daemon.url)
        self.client = numd.Client()

    def close(self):
        self.client.close()
        self.daemon.stop()

    def run(self, before=None, *, status=0):
        """Runs the blocks that are left, or those before the one that holds these words."""
        for _ in range(self._find(before) if before else len(self.unread)):
            self.run_block(self.unread.pop(0), status=status)

    def take(self, words):
        """Runs up to the block that holds these words, and leaves that one to the caller."""
        self.run(before=words)
        return self.unread.pop(0)

    def text_of(self, block):
        text = re.sub(r"(?<=:)7878\b", str(self.daemon.port), block.text)
        for theirs, ours in self.swaps.items():
            text = text.replace(theirs, ours)
        return text

    def run_block(self, block, *, status=0):
        text, shown = self.text_of(block), None
        match block.language:
            case "sh":
                self.printed = self._run_commands(block, text, status)
            case "console":
                commands, shown = split_session(text)
                self.printed = self._run_commands(block, commands, status)
            case "python":
                with redirect_stdout(io.StringIO()) as output:
                    self.run_python(block, self.names)
                self.printed = output.getvalue()
            case "c":
                self.printed = self._run_c(block, text)
            case "text":
                shown = text
            case _:
                raise AssertionError(f"{block} is neither run nor listed in test_manual.py")
        if shown is not None:
            assert is_as_shown(self.printed, shown), f"{block} shows\n{shown}not\n{self.printed}"

    def run_python(self, block, names):
        # The padding lets a traceback point into the page.
        exec(compile("\n" * block.line + self.text_of(block), ROOT / block.page, "exec"), names)

    def _find(self, words):
        places = [i for i, block in enumerate(self.unread) if words in block.text]
        assert places, f"no block that is left holds {words!r}"
        return places[0]

    def _run_commands(self, block, commands, status):
        printed = ""
        for i, part in enumerate(STARTS_NUMD.split(commands)):
            if i % 2:
                self.daemon.stop()
                self.daemon = TypedDaemon(part, self.daemon.port)
                printed += self.daemon.ready_line
            elif part:
                printed += run_bash(block, part, status)
        return printed

    def _run_c(self, block, source):
        Path("example.c").write_text(source)
        command = ["cc", "-Wall", "-Werror", "example.c", "-o", "example", "-lnumd"]
        command += [f"-I{ROOT}/clients/c/include", f"-L{BUILD}", f"-Wl,-rpath,{BUILD.resolve()}"]
        return run_bash(block, f"{shlex.join(command)}\n./example", 0)


def run_bash(block, script, status):
    """What a terminal would show. Nothing that the script starts outlives it."""
    with subprocess.Popen(
        ["bash", "-e", "-o", "pipefail", "-c", script],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as bash:
        try:
            printed = bash.communicate(timeout=PATIENCE_SECONDS)[0]
        finally:
            with suppress(ProcessLookupError):
                os.killpg(bash.pid, signal.SIGKILL)
    assert bash.returncode == status, f"{block} ended with {bash.returncode}:\n{printed}"
    return printed
