"""/metrics says what happened, and only to those who may know. Prometheus's own tools read it."""

import json
import re
import socket
import subprocess
from contextlib import suppress
from http.client import HTTPResponse
from urllib.parse import quote, urlencode
from urllib.request import ProxyHandler, build_opener

import numpy as np
import pytest
from daemons import ROOT, numd
from manual_blocks import example
from owners import PROCESS, Owner
from programs import ENVIRONMENT, free_port, needs, run
from tenants import CLIENTS, TOKENS, bearer, eventually, read_answer, start_box_fixture  # noqa: F401

parser = pytest.importorskip("prometheus_client.parser")

PAGE = "docs/operate/monitoring.md"
MATRIX = {"a": [[4, 2], [2, 3]]}
RAW = dict.fromkeys(("Content-Type", "Accept"), "application/octet-stream")
SPARE_NAMES = 256
PIECE_BYTES = 256 << 10  # of a streamed reply


class Scrape:
    def __init__(self, box, who="watcher"):
        answer = box.ask(who, "GET", "/metrics")
        assert answer.status == 200
        self.text = answer.body.decode()
        self.families = list(parser.text_string_to_metric_families(self.text))
        self.samples = [sample for family in self.families for sample in family.samples]

    def values(self, name, **labels):
        return [
            sample.value
            for sample in self.samples
            if sample.name == f"numd_{name}" and labels.items() <= sample.labels.items()
        ]

    def __call__(self, name, **labels):
        (value,) = self.values(name, **labels)
        return value

    def labels(self, key):
        return {sample.labels[key] for sample in self.samples if key in sample.labels}


@pytest.fixture
def box(start_box, tmp_path):
    clients = CLIENTS | {"a": CLIENTS["a"] | {"memory": "8MiB"}}
    return start_box("--state-dir", tmp_path / "state", clients=clients)


@pytest.fixture
def used(box):
    """Every family has a sample."""
    for who in "ab":
        client = box.client(who)
        client.cholesky(client.put("k", MATRIX["a"]))
        Owner(box.daemon, who, bearer(who)).open().take(1)
        client.snapshot()
    return box


def test_requests_and_their_bytes_are_counted(box):
    body = json.dumps(MATRIX).encode()
    replies = [box.ask("a", "POST", "/v1/ops/cholesky", body) for _ in range(3)]
    replies.append(box.ask("a", "GET", "/v1/buffers/none"))
    box.ask(None, "GET", "/v1/info")

    scrape = Scrape(box)
    assert scrape("sent_bytes_total", client="a") == sum(len(reply.body) for reply in replies)
    assert scrape("received_bytes_total", client="a") == 3 * len(body)
    assert scrape("requests_total", client="a", method="POST", status="200") == 3
    assert scrape("requests_total", client="a", method="GET", status="404") == 1
    assert scrape("daemon_requests_total", status="401") == 1
    assert scrape.labels("client") == {"a"}


@pytest.mark.parametrize("headers", [RAW, {}], ids=["known length", "chunked"])
def test_streamed_bodies_are_counted(box, headers):
    size = 3_500_000
    box.ask("a", "PUT", f"/v1/buffers/x?dtype=u8&shape={size}", bytes(size), RAW)
    before = Scrape(box)
    assert before("received_bytes_total", client="a") == size
    sent = len(box.ask("a", "GET", "/v1/buffers/x", headers=headers).body)
    assert sent >= size
    assert Scrape(box)("sent_bytes_total", client="a") - before("sent_bytes_total") == sent


def test_the_end_of_a_reply_is_counted_before_it_leaves(start_box, tmp_path):
    """Otherwise a caller that has the whole reply could scrape too soon. A Unix socket holds less
    than a piece, so the daemon is still sending the last one when the test scrapes."""
    box, size = start_box("--listen", f"unix:{tmp_path}/s"), 2 * PIECE_BYTES
    box.client("a").zeros("x", size, "u8")
    with socket.socket(socket.AF_UNIX) as reader, socket.socket(socket.AF_UNIX) as scraper:
        for connection in (reader, scraper):
            connection.connect(f"{tmp_path}/s")
        with HTTPResponse(box.begin("a", "GET", "/v1/buffers/x", 0, RAW, reader)) as download:
            download.begin()
            assert len(download.read(PIECE_BYTES + 1)) > PIECE_BYTES
            page = read_answer(box.begin("a", "GET", "/metrics", connection=scraper)).body
    assert float(re.search(rb'sent_bytes_total{client="a"} (.*)', page)[1]) > size


def test_a_long_transfer_shows_while_it_lasts(box):
    size, part = 64 << 20, 3 << 20
    upload = box.begin("b", "PUT", f"/v1/buffers/x?dtype=u8&shape={size}", size, RAW)
    upload.sendall(bytes(part))
    eventually(lambda: sum(Scrape(box).values("received_bytes_total", client="b")) > part / 2)
    upload.sendall(bytes(size - part))
    before = len(read_answer(upload).body)

    download = box.begin("b", "GET", "/v1/buffers/x", headers=RAW)
    begun = download.makefile("rb").read(part)
    assert len(begun) == part
    assert part / 2 < Scrape(box)("sent_bytes_total", client="b") - before < size
    assert Scrape(box)("received_bytes_total", client="b") == size


def test_a_request_that_is_cut_off_has_no_status(box):
    box.begin("a", "PUT", "/v1/buffers/x", 100).close()
    eventually(lambda: Scrape(box).values("requests_total", client="a", status="none") == [1])


def test_histograms_hold_the_times_that_replies_gave(box):
    replies = [box.ask("a", "POST", "/v1/ops/cholesky", MATRIX) for _ in range(4)]
    job = box.ask("a", "POST", "/v1/ops/cholesky", MATRIX, {"Prefer": "respond-async"}).json["job"]
    replies.append(box.ask("a", "GET", f"/v1/jobs/{job}?wait=60"))
    box.ask("a", "GET", f"/v1/jobs/{job}")  # which is no more work

    scrape = Scrape(box)
    for name in ("queue", "device"):
        timings = (re.search(rf"{name};dur=([\d.]+)", r.headers["Server-Timing"]) for r in replies)
        seconds = sum(float(found[1]) for found in timings) / 1000
        assert scrape(f"{name}_seconds_sum", client="a") == pytest.approx(seconds, abs=1e-5)
        buckets = scrape.values(f"{name}_seconds_bucket", client="a")
        assert buckets == sorted(buckets)
        assert buckets[-1] == scrape(f"{name}_seconds_count", client="a") == 5
        assert scrape(f"daemon_{name}_seconds_count") == 5


def test_memory_is_what_each_client_is_told(box):
    a, b = box.client("a"), box.client("b")
    a.define_optimizer("run", "adamw", [a.zeros("w", 1 << 18, dtype="f32")], lr=1)
    b.put("x", np.zeros(1000))
    used = {who: client.info()["memory_used"] for who, client in (("a", a), ("b", b))}

    scrape = Scrape(box)
    assert {who: scrape("memory_used_bytes", client=who) for who in used} == used
    assert scrape("daemon_memory_used_bytes") == sum(used.values())
    assert scrape("memory_limit_bytes", client="a") == 8 << 20
    assert [scrape("optimizers", client=who) for who in "ab"] == [1, 0]

    box.ask("ops", "DELETE", "/v1/clients/a")
    assert Scrape(box)("memory_used_bytes", client="a") == 0


def test_the_queue_shows_while_a_client_is_busy(box):
    b = box.client("b")
    b.put("k", np.eye(1024))
    call = {"a": {"buffer": "k"}, "store": {"factor": "l"}}

    def shows_a_queue():
        for _ in range(20):
            box.ask("b", "POST", "/v1/ops/cholesky", call, {"Prefer": "respond-async"})
        return Scrape(box)("queue_depth", client="b") > 0

    eventually(shows_a_queue)
    box.ask("b", "POST", "/v1/sync")
    assert Scrape(box)("queue_depth", client="b") == 0


def test_steps_that_wait_for_other_workers_show(box):
    b = box.client("b")
    b.define_optimizer("run", "sgd", [b.zeros("w", 1, dtype="f32")], lr=1, workers=2)

    def step(worker, headers=None):
        body = {"grads": {"w": [1]}, "worker": worker, "step": 1}
        return box.ask("b", "POST", "/v1/optimizers/run/step", body, headers).status

    assert step(0, {"Prefer": "respond-async"}) == 202
    eventually(lambda: Scrape(box)("waiting_steps", client="b") == 1)
    assert step(1) == 200
    assert Scrape(box)("waiting_steps", client="b") == 0


def test_snapshots_have_an_age_and_their_failures_show(box, tmp_path):
    a = box.client("a")
    a.put("x", [1])
    assert Scrape(box).values("snapshot_age_seconds") == []
    a.snapshot()
    eventually(lambda: Scrape(box)("snapshot_age_seconds", client="a") > 0.5)
    older = Scrape(box)("snapshot_age_seconds", client="a")
    a.snapshot()
    assert Scrape(box)("snapshot_age_seconds", client="a") < older

    obstacle = tmp_path / "state/a.snapshot.partial"
    obstacle.mkdir()
    with pytest.raises(numd.Error):
        a.snapshot()
    assert Scrape(box)("snapshot_failures_total", client="a") == 1
    obstacle.rmdir()

    box.daemon.stop()
    (tmp_path / "state/a.snapshot.safetensors").write_bytes(b"damaged")
    box.daemon.start()
    for who in ("a", "watcher"):
        scrape = Scrape(box, who)
        assert scrape("snapshot_unrestored", client="a") == 1
        assert scrape.values("snapshot_age_seconds") == []


def test_a_run_shows_from_its_claim_to_its_removal(box):
    owner, host = Owner(box.daemon, "a", bearer("a")), 'a"} 1\\\u2028b'
    box.ask("a", "PUT", f"/v1/owners/{owner.id}?host={quote(host)}&process={PROCESS}")
    owner.open("lr0.1", rank=2)
    labels = {"client": "a", "run": "lr0.1", "rank": "2"}
    scrape = Scrape(box)
    assert (scrape("run_step", **labels), scrape("run_owned", **labels)) == (0, 1)
    assert scrape("run_owner_info", **labels, host=host, process=str(PROCESS)) == 1
    assert scrape.values("run_checkpoint_age_seconds") == []

    owner.take(10, "lr0.1", rank=2, disk=False, wait=True)
    assert Scrape(box).values("run_disk_checkpoint_age_seconds") == []
    owner.flush()
    eventually(lambda: Scrape(box)("run_checkpoint_age_seconds") > 0.2)
    owner.take(20, "lr0.1", rank=2, disk=False, wait=True)
    scrape, described = Scrape(box), owner.describe("lr0.1")
    assert scrape("run_step") == 20
    assert scrape("run_steps_per_second") == pytest.approx(described["steps_per_second"], rel=1e-5)
    gap = scrape("run_disk_checkpoint_age_seconds") - scrape("run_checkpoint_age_seconds")
    assert gap > 0.2
    assert scrape("run_disk_bytes") == described["disk_bytes"] > 4000
    assert scrape("run_host_memory_bytes") >= 8000
    assert scrape("run_failing") == scrape("run_idle_seconds") == 0

    owner.leave()
    eventually(lambda: Scrape(box)("run_idle_seconds") > 0)
    scrape = Scrape(box)
    assert scrape("run_owned") == scrape("run_steps_per_second") == 0
    assert scrape.values("run_owner_info") == []
    owner.expect("DELETE", "runs/lr0.1")
    assert Scrape(box).labels("run") == set()


def test_a_failed_write_of_a_checkpoint_shows_until_one_works(box, tmp_path):
    owner = Owner(box.daemon, "a", bearer("a")).open()
    obstacle = tmp_path / "state/runs/a/run/partial"
    obstacle.mkdir(parents=True)
    owner.take(1, disk=True)
    eventually(lambda: Scrape(box)("run_failing", client="a", run="run") == 1)
    obstacle.rmdir()
    owner.flush()
    assert Scrape(box)("run_failing") == 0


def test_a_tenant_sees_only_itself(used):
    own = Scrape(used, "a")
    assert own.labels("client") == {"a"}
    assert "numd_daemon_" not in own.text
    assert own("buffers") == own("run_step") == 1
    for who in ("ops", "watcher"):
        assert Scrape(used, who).labels("client") == {"a", "b"}
    assert used.ask(None, "GET", "/metrics").status == 401
    assert used.ask("watcher", "GET", "/v1/info").status == 403


def test_callers_cannot_make_up_series(start_box):
    box = start_box("--max-clients", "4", clients={})
    name = "%22%7D%5C%3Cb%3Emine"
    box.ask(None, "PUT", f"/v1/buffers/{name}", [1], {"X-Numd-Client": "holder"})
    box.ask(None, "MINE", f"/{name}")
    box.ask(None, "GET", "/v1/info", headers={"X-Numd-Client": 'mine"}'})
    visitors = SPARE_NAMES + 20
    for number in range(visitors):
        assert box.ask(None, "GET", "/v1/info", None, {"X-Numd-Client": f"n{number}"}).status == 200

    scrape = Scrape(box, None)
    assert "mine" not in scrape.text.lower()
    assert len(scrape.labels("client")) == 4 + SPARE_NAMES
    assert scrape("buffers", client="holder") == 1
    assert scrape("daemon_requests_total", route="/v1/info", status="200") == visitors


def test_the_manual_lists_every_family(used):
    page = (ROOT / PAGE).read_text()
    names = re.findall(r"^# TYPE numd_(\w+)", Scrape(used).text, re.MULTILINE)
    rows = "".join(re.findall(r"^\| (`numd_.*?) \|", page, re.MULTILINE))
    listed = {name.removeprefix("daemon_") for name in re.findall(r"`numd_(\w+)`", rows)}
    assert {name.removeprefix("daemon_") for name in names} == listed


@needs("promtool")
@pytest.mark.parametrize("who", ["a", "watcher"])
def test_promtool_finds_nothing(used, who):
    assert run("promtool", "check", "metrics", input=Scrape(used, who).text) == ""


@needs("prometheus")
def test_prometheus_scrapes_and_alerts_as_the_manual_says(used, tmp_path):
    config = example(PAGE, "scrape_configs").replace("7878", str(used.address[1]))
    (tmp_path / "prometheus.yml").write_text(re.sub(r"\b15s", "200ms", config))
    (tmp_path / "numd-alerts.yml").write_text(example(PAGE, "groups:"))
    (tmp_path / "monitor.token").write_text(TOKENS["watcher"] + "\n")
    address = f"127.0.0.1:{free_port()}"

    def query(expression):
        url = f"http://{address}/api/v1/query?{urlencode({'query': expression})}"
        with suppress(OSError), build_opener(ProxyHandler({})).open(url) as reply:
            results = json.load(reply)["data"]["result"]
            return {each["metric"].get("client"): float(each["value"][1]) for each in results}

    command = ["prometheus", "--config.file=prometheus.yml", "--storage.tsdb.path=data"]
    command.append(f"--web.listen-address={address}")
    with subprocess.Popen(command, cwd=tmp_path, env=ENVIRONMENT) as prometheus:
        try:
            used.client("a").zeros("most", 15 << 19, dtype="u8")
            eventually(lambda: query('ALERTS{alertname="NumdQuotaNearlyFull"}') == {"a": 1})
            assert query('up{job="numd"}') == {None: 1}
            assert query("numd_buffers") == {"a": 2, "b": 1}

            def has_a_quantile():
                used.ask("b", "POST", "/v1/ops/cholesky", MATRIX)
                return query(example(PAGE, "histogram_quantile")).get("b", 0) > 0

            eventually(has_a_quantile)
            rules = example(PAGE, "groups:")
            for name in set(re.findall(r"\bnumd_\w+", rules)):
                assert query(name), f"an alert watches {name}, which has no samples"
        finally:
            prometheus.terminate()
