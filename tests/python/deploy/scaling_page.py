"""The examples of docs/scaling.md, for the tests that run them."""

import re
import socket

from daemons import ROOT

BLOCKS = re.findall(r"^```\w+\n(.*?)^```", (ROOT / "docs/scaling.md").read_text(), re.M | re.S)


def example(word, *addresses):
    """The block that has `word`, with these URLs or addresses in place of its daemons'."""
    (block,) = (block for block in BLOCKS if word in block)
    return re.sub(
        r"127\.0\.0\.1:790(\d)", lambda m: addresses[int(m[1])].removeprefix("http://"), block
    )


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as placeholder:
        return placeholder.getsockname()[1]
