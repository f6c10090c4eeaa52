#!/usr/bin/env python3
"""Writes docs/reference/ops.md, the reference of the ops, from the table that a daemon serves."""

import argparse
import json
import os
import re
import subprocess
import sys
import urllib.request
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).resolve().parents[1]
PAGE = ROOT / "docs/reference/ops.md"

OPENING = """\
# Ops

<!-- Written by scripts/ops_page.py from the rows in server/ops. Change those, and run it. -->

This page lists every op with its inputs, arguments and outputs. `POST /v1/ops/OP`
[calls an op](api.md#ops), and `GET /v1/ops` returns this list as JSON.

Inputs and outputs are tensors, and arguments are scalars. A name in [brackets] is optional, and
`name=value` shows an argument's default. In a shape, `...` stands for any batch dimensions. No op
changes its inputs, so to change a buffer, store an output over it.
"""

# Where a family is explained at length.
GUIDES = {
    "Linear algebra": "../guide/linear-algebra.md",
    "Quantization": "../guide/ops.md#block-wise-quantization",
    "Linear layers": "../guide/ops.md#linear-layers",
    "Int8": "../guide/ops.md#int8",
    "Sparse products": "../guide/ops.md#sparse-times-dense",
    "Statistics": "../guide/ops.md#statistics",
    "Sparse rows": "../guide/ops.md#sparse-rows",
    "Four-bit ranges": "../guide/ops.md#four-bit-ranges",
    "The Fisher product": "../guide/ops.md#the-fisher-product",
}

Json = dict[str, Any]


class Row(NamedTuple):
    role: str
    name: str
    meaning: str


def fetch_ops(url: str) -> list[Json]:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"{url}/v1/ops") as reply:
        return list(json.load(reply)["ops"])


def ops_of_program(numd: Path) -> list[Json]:
    command = [str(numd), "--listen", "127.0.0.1:0", "--backend", "cpu"]
    plain = {name: value for name, value in os.environ.items() if not name.startswith("NUMD_")}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=plain) as daemon:
        try:
            assert daemon.stdout
            ready = re.match(r"numd listening on (\S+)", daemon.stdout.readline())
            return fetch_ops(ready[1]) if ready else sys.exit(f"{numd} did not start")
        finally:
            daemon.terminate()


def escaped(text: str) -> str:
    """A star between spaces means nothing to Markdown, and reads better left alone."""
    return re.sub(r"([|<]|(?<! )\*|\*(?! ))", r"\\\1", text)


def allowed_values(argument: Json) -> str:
    if "choices" in argument:
        return ", ".join(f"`{choice}`" for choice in argument["choices"])
    least, most = argument.get("minimum"), argument.get("maximum")
    # Bounds that only keep a value within its type say nothing.
    most = None if most is None or most > 1e15 else most
    if least is None or least < -1e15:
        return ""
    return f"from {least:g}" if most is None else f"{least:g} to {most:.10g}"


def argument_row(argument: Json) -> Row:
    name, default, values = argument["name"], argument["default"], allowed_values(argument)
    if default is not None:
        shown = default if isinstance(default, str) else json.dumps(default)
        name = f"`{name}={shown}`"
    else:
        name = f"`{name}`" if argument.get("required") else f"[`{name}`]"
    return Row("Argument", name, escaped(argument["doc"]) + (f" ({values})" if values else ""))


def port_row(role: str, port: Json) -> Row:
    name = f"`{port['name']}`"
    return Row(role, f"[{name}]" if port["optional"] else name, escaped(port["doc"]))


def rows_of(op: Json) -> list[Row]:
    return [
        *(port_row("Input", port) for port in op["inputs"]),
        *map(argument_row, op["arguments"]),
        *(port_row("Output", port) for port in op["outputs"]),
    ]


def without_repeats(op: Json, first_seen: dict[Row, str]) -> Iterator[Row]:
    """A run of rows that an earlier op has too becomes one, which points there."""
    owned = [(first_seen.setdefault(row, op["name"]), row) for row in rows_of(op)]
    for (owner, role), pairs in groupby(owned, lambda pair: (pair[0], pair[1].role)):
        run = [row for _, row in pairs]
        if owner == op["name"] or len(run) == 1:
            yield from run
        else:
            yield Row(role, ", ".join(row.name for row in run), f"as for {link(owner)}")


def link(op: str) -> str:
    return f"[`{op}`](#{op})"


def family_lines(family: str, ops: list[Json]) -> Iterator[str]:
    yield from ("", f"## {family}")
    if family in GUIDES:
        yield from ("", f"[The guide]({GUIDES[family]}) explains the ops of this family.")
    first_seen: dict[Row, str] = {}
    for op in ops:
        yield from ("", f"### {op['name']}", "", escaped(op["doc"]), "")
        yield from ("| | Name | Meaning |", "| --- | --- | --- |")
        for role, rows in groupby(without_repeats(op, first_seen), lambda row: row.role):
            for i, row in enumerate(rows):
                yield f"| {'' if i else role + 's '}| {row.name} | {row.meaning} |"


def render(ops: list[Json]) -> str:
    families: dict[str, list[Json]] = {}
    for op in ops:
        families.setdefault(op["family"], []).append(op)
    lines = [OPENING, "| Family | Ops |", "| --- | --- |"]
    for family, members in families.items():
        lines.append(f"| {family} | {', '.join(link(op['name']) for op in members)} |")
    for family, members in families.items():
        lines += family_lines(family, members)
    return "\n".join(lines) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--numd", type=Path, default=ROOT / "build/numd", help="a daemon to start")
    parser.add_argument("--url", help="a running daemon to ask instead")
    options = parser.parse_args()
    if not options.url and not options.numd.is_file():
        parser.error(f"there is no {options.numd}; build it, or give --numd or --url")
    ops = fetch_ops(options.url) if options.url else ops_of_program(options.numd)
    PAGE.write_text(render(ops), encoding="utf-8")


if __name__ == "__main__":
    main()
