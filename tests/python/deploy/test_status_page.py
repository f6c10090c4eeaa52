"""The status page in Chromium."""

from urllib.parse import quote

import pytest
from owners import Owner
from programs import needs
from tenants import TOKENS, eventually, start_box_fixture  # noqa: F401

pytest.importorskip("selenium")
pytestmark = needs("chromium", "chromedriver")

from browser import open_browser  # noqa: E402

MARKUP = '<img src=x onerror="document.title=1">'


class Page:
    def __init__(self, browser):
        self.browser = browser

    def evaluate(self, expression, *arguments):
        return self.browser.execute_script(f"return {expression}", *arguments)

    def text(self, selector):
        """Empty if it is hidden."""
        return self.browser.find_element("css selector", selector).text

    def rows(self, table="clients"):
        """Each row's cells by their headings. Read at one go, since the page redraws them."""
        found = f"[...document.querySelectorAll('#{table} tr')]"
        headings, *rows = self.evaluate(f"{found}.map(r => [...r.cells].map(c => c.textContent))")
        return {row[0]: dict(zip(headings, row, strict=True)) for row in rows}

    def awaits(self, state):
        eventually(lambda: self.text("#state") == state)

    def enter(self, token):
        self.awaits("Locked")
        self.browser.find_element("id", "token").send_keys(token + "\n")


@pytest.fixture(scope="module")
def browser():
    with open_browser() as opened:
        yield opened


@pytest.fixture
def visit(browser):
    def go(box):
        browser.get_log("browser")
        browser.get(box.daemon.url)
        return Page(browser)

    yield go
    browser.get("about:blank")


def test_it_follows_the_clients_and_the_daemon(start_box, visit):
    box = start_box("--memory", "64MiB", clients={})
    with box.daemon.client("__proto__") as client:
        client.zeros(MARKUP, 3 << 20, dtype="u8")
        page = visit(box)
        page.awaits("Ready")
        assert page.text("#memory").split("\n") == ["Memory", "3 MiB", "of 64 MiB"]
        assert page.rows()["__proto__"]["Memory"] == "3 MiB of 64 MiB"
        assert box.daemon.backend in page.text("#about")

        def shows_traffic():
            client.get(MARKUP)
            client.cholesky([[1.0]])
            row = page.rows()["__proto__"]
            return row["Out"].endswith("iB/s") and row["Mean run"].endswith("s")

        eventually(shows_traffic)
    assert page.text("#traffic .figure").endswith("iB/s")
    assert page.browser.get_log("browser") == []
    loaded = page.evaluate("performance.getEntriesByType('resource').map(each => each.name)")
    assert set(loaded) == {f"{box.daemon.url}/metrics"}

    box.daemon.stop()
    page.awaits("Unreachable")
    assert "not answering" in page.text("#notice")
    box.daemon.start()
    page.awaits("Ready")
    assert page.rows() == {} and page.text("#empty") and not page.text("#notice")


def test_it_shows_runs_and_their_owners_as_text(start_box, visit, tmp_path):
    box = start_box("--state-dir", tmp_path / "state", "--disk-quota", "1MiB", clients={})
    owner, host = Owner(box.daemon), f"{MARKUP}\u2028numd_ready -1\u2028"
    owner.open("done").take(3, "done")
    owner.expect("DELETE", "runs/done/owner")
    owner.flush()
    box.ask(None, "PUT", f"/v1/owners/{owner.id}?host={quote(host)}&process=7", None, owner.headers)
    owner.open("live", rank=0)
    for step in (1000, 2000):
        owner.take(step, "live", rank=0, size=1 << 19, disk=True)

    page = visit(box)
    page.awaits("Ready")
    eventually(lambda: page.rows("runs")["live, rank 0"]["On disk"] == "failing")
    rows = page.rows("runs")
    assert list(rows) == ["live, rank 0", "done"]
    live, done = rows.values()
    assert (live["Client"], live["Owner"], live["Step"]) == ("alice", f"{host}:7", "2,000")
    assert live["Steps/s"][0].isdigit() and live["Checkpoint"].endswith("s ago")
    assert done["Owner"].startswith("idle") and done["On disk"].endswith("s ago")
    assert page.evaluate("[document.images.length, document.title]") == [0, "numd"]
    assert page.browser.get_log("browser") == []

    for name in ("live", "done"):
        owner.expect("DELETE", f"runs/{name}")
    eventually(lambda: not page.text("#runs"))


def test_it_asks_for_a_token_and_shows_what_that_may_see(start_box, visit):
    box = start_box()
    for who in "ab":
        box.client(who).put("x", [1])
    page = visit(box)
    page.enter("not-the-token-of-anyone")
    eventually(lambda: page.text("#refusal"))
    assert not page.text("main")

    page.enter(TOKENS["a"])
    page.awaits("Ready")
    assert list(page.rows()) == ["a"]
    page.browser.refresh()
    page.awaits("Ready")

    page.browser.find_element("id", "forget").click()
    page.enter(TOKENS["watcher"])
    page.awaits("Ready")
    assert list(page.rows()) == ["a", "b"]
    assert page.browser.current_url == f"{box.daemon.url}/"


def test_markup_in_a_name_stays_text(start_box, visit):
    """The daemon allows no such name, so the page is given it in place of a reply."""
    page = visit(start_box(clients={}))
    page.awaits("Ready")
    escaped = MARKUP.replace('"', '\\"')
    metrics = f'numd_build_info{{device="{escaped}"}} 1\nnumd_buffers{{client="{escaped}"}} 1\n'
    page.evaluate("window.fetch = async () => new Response(arguments[0])", metrics)
    eventually(lambda: list(page.rows()) == [MARKUP])
    assert page.text("#about").startswith(MARKUP)
    assert page.evaluate("[document.images.length, document.title]") == [0, "numd"]


def test_refused_strangers_count_as_failing(start_box, visit):
    box = start_box()
    page = visit(box)
    page.enter(TOKENS["watcher"])
    page.awaits("Ready")

    def shows_refusals():
        assert box.ask(None, "GET", "/v1/info").status == 401
        return page.text("#requests .note").endswith("refused or failed")

    eventually(shows_refusals)
    eventually(lambda: page.text("#requests .note") == "none failing")
