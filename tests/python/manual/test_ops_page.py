"""docs/reference/ops.md says what the daemon's table does."""

import runpy
from pathlib import Path
from types import SimpleNamespace

script = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[3] / "scripts/ops_page.py")))


def test_the_page_is_current(daemon):
    page = script.PAGE.read_text(encoding="utf-8")
    stale = "docs/reference/ops.md is stale: build the daemon, and run scripts/ops_page.py"
    assert page == script.render(script.fetch_ops(daemon.url)), stale


def test_each_guide_is_for_a_family_and_exists(daemon):
    assert script.GUIDES.keys() <= {op["family"] for op in script.fetch_ops(daemon.url)}
    for guide in script.GUIDES.values():
        name, _, anchor = guide.partition("#")
        text = (script.PAGE.parent / name).read_text(encoding="utf-8")
        assert not anchor or f"# {anchor}\n" in text.lower().replace(" ", "-").replace("#-", "# ")
