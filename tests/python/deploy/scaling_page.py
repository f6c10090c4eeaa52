"""The examples of docs/operate/scaling.md, for the tests that run them."""

import re

import manual_blocks


def example(words, *addresses):
    """The block that has these words, with these URLs or addresses in place of its daemons'."""
    text = manual_blocks.example("docs/operate/scaling.md", words)
    return re.sub(
        r"127\.0\.0\.1:790(\d)", lambda m: addresses[int(m[1])].removeprefix("http://"), text
    )
