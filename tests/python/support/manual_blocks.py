"""The fenced blocks of the manual, and what it means for output to be as a page shows it."""

import math
import re
import textwrap
from typing import NamedTuple

from daemons import ROOT

PAGES = ["README.md", *sorted(str(path.relative_to(ROOT)) for path in ROOT.glob("docs/**/*.md"))]

FENCED = re.compile(r"^( *)(```+|~~~+) *(\S*).*\n((?:.*\n)*?)\1\2$", re.MULTILINE)
PROMPTED = re.compile(r"^\$ ((?:.*\\\n)*.*\n)", re.MULTILINE)
# Not a part of a name, an address or a version.
FRACTION = re.compile(r"(?<![\w.])(\d+\.\d+)(?![\w.])")


class Block(NamedTuple):
    page: str
    line: int
    language: str
    text: str

    def __str__(self):
        return f"the block at {self.page}:{self.line}"


def blocks_of(page):
    text = (ROOT / page).read_text(encoding="utf-8")
    return [
        Block(page, text.count("\n", 0, found.start()) + 1, found[3], textwrap.dedent(found[4]))
        for found in FENCED.finditer(text)
    ]


def example(page, words):
    """The text of the one block of the page that holds these words."""
    (text,) = (block.text for block in blocks_of(page) if words in block.text)
    return text


def split_session(text):
    """The commands of a console block, and the output that it shows."""
    parts = PROMPTED.split(text)
    return "".join(parts[1::2]), "".join(parts[::2])


def is_as_shown(printed, shown):
    """Any run of spaces and line ends is as good as another, and … stands for anything.

    Fractions agree to six digits, since the back ends round differently.
    """
    parts = FRACTION.split(" ".join(shown.split()))
    pattern = r"(\d+(?:\.\d+)?)".join(re.escape(part).replace("…", ".*") for part in parts[::2])
    found = re.fullmatch(pattern, " ".join(printed.split()))
    return bool(found) and all(
        math.isclose(float(ours), float(theirs), rel_tol=1e-6)
        for ours, theirs in zip(found.groups(), parts[1::2], strict=True)
    )
