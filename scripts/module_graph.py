"""Prints "USER USED" for each module of server/ or clients/ that uses another one.

scripts/lint gives these lines to tsort, which names any circle. A C file uses those whose symbols
its object file needs, whichever header declares them, so build/ must be up to date. A Python file
uses those that it imports, even inside a function.
"""

import ast
import json
import shlex
import subprocess
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PYTHON_SOURCE = ROOT / "clients/python/src"


def object_files(folder: Path) -> Iterator[tuple[Path, Path]]:
    """Each C file in the folder, with its object file. Tests compile some again for themselves."""
    for entry in json.loads((ROOT / "build/compile_commands.json").read_text()):
        source, directory = Path(entry["file"]).resolve(), Path(entry["directory"]).resolve()
        words = shlex.split(entry["command"])
        output = directory / words[words.index("-o") + 1]
        if source.is_relative_to(folder) and not output.is_relative_to(ROOT / "build/tests"):
            yield source, output


def symbols(object_file: Path, kind: str) -> list[str]:
    command = ["nm", "--extern-only", "--just-symbols", kind, str(object_file)]
    return subprocess.check_output(command, text=True).split()


def c_uses(folder: Path) -> Iterator[tuple[Path, Path]]:
    objects = dict(object_files(folder))
    owners = {
        name: source
        for source, output in objects.items()
        for name in symbols(output, "--defined-only")
    }
    for source, output in objects.items():
        for name in owners.keys() & symbols(output, "--undefined-only"):
            yield source, owners[name]


def module_at(stem: Path) -> Path | None:
    candidates = (stem.with_suffix(".py"), stem / "__init__.py")
    return next((path for path in candidates if path.exists()), None)


def imports_of(source: Path) -> Iterator[Path | None]:
    """The file that each imported name comes from, or None if it is another project's."""
    for node in ast.walk(ast.parse(source.read_bytes())):
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield module_at(PYTHON_SOURCE.joinpath(*alias.name.split(".")))
        elif isinstance(node, ast.ImportFrom):
            base = source.parents[node.level - 1] if node.level else PYTHON_SOURCE
            stem = base.joinpath(*(node.module or "").split("."))
            for alias in node.names:
                yield module_at(stem / alias.name) or module_at(stem)


def main() -> None:
    uses = {*c_uses(ROOT / "server"), *c_uses(ROOT / "clients")}
    for source in PYTHON_SOURCE.rglob("*.py"):
        uses |= {(source, used) for used in imports_of(source) if used}
    for user, used in sorted(uses):
        print(user.relative_to(ROOT), used.relative_to(ROOT))


if __name__ == "__main__":
    main()
