"""--log-requests writes one line a request, which no caller can forge or break."""

import json
from datetime import datetime, timezone

import pytest
from manual_blocks import example
from snapshot_files import await_log
from tenants import TOKENS, eventually, read_answer, start_box_fixture  # noqa: F401


def fields_of(line):
    return dict(field.split("=") for field in line.removeprefix("numd: ").split(" "))


def next_line(box):
    """The fields of the one line that the daemon writes next."""
    (line,) = await_log(box.log, "\n").splitlines()
    assert line.isascii() and line.isprintable()
    assert not any(token in line for token in TOKENS.values())
    return fields_of(line)


def start_logging(start_box):
    """Not a fixture, since pytest gives a test another stderr than it gave the fixtures."""
    box = start_box("--log-requests")
    box.log.readouterr()
    return box


def test_nothing_is_logged_unasked(start_box):
    box = start_box()
    box.ask("a", "GET", "/v1/info")
    box.daemon.stop()
    assert "/v1/info" not in box.log.readouterr().err


def test_a_line_says_who_asked_what_and_how_it_went(start_box):
    box = start_logging(start_box)
    body = json.dumps({"a": [[4, 2], [2, 3]]}).encode()
    answer = box.ask("a", "POST", "/v1/ops/cholesky?upper=true", body)
    fields = next_line(box)
    assert list(fields) == list(fields_of(example("docs/operate/monitoring.md", "peer=").strip()))

    logged_at = datetime.strptime(fields.pop("time"), "%Y-%m-%dT%H:%M:%S.%f%z")
    assert abs(datetime.now(timezone.utc) - logged_at).total_seconds() < 60
    assert 0 < float(fields.pop("seconds")) < 60
    assert fields == {
        "peer": "127.0.0.1",
        "client": "a",
        "method": "POST",
        "path": "/v1/ops/cholesky",
        "status": "200",
        "received": str(len(body)),
        "sent": str(len(answer.body)),
    }


def test_refusals_and_requests_that_break_off(start_box):
    box = start_logging(start_box)
    box.ask(None, "GET", f"/v1/info?token={TOKENS['a']}")
    assert {"client": "", "status": "401"}.items() <= next_line(box).items()
    box.begin("a", "PUT", "/v1/buffers/x", 100).close()
    assert {"client": "a", "status": "none", "cut": "true"}.items() <= next_line(box).items()


@pytest.mark.parametrize(
    ("target", "logged"),
    [
        ("/v1/buffers/a%0Anumd:%20client%3Dops", "/v1/buffers/a%0Anumd:%20client%3Dops"),
        ('/v1/buffers/\x1b[2J"<b>"client=ops', "/v1/buffers/%1B[2J%22%3Cb%3E%22client%3Dops"),
        ("/v1/buffers/\u202eé", "/v1/buffers/%E2%80%AE%C3%A9"),
        ("/" + "x" * 5000, "/" + "x" * 505 + "..."),
        (f"http://a:{TOKENS['a']}@localhost/v1/info", "-"),
    ],
    ids=["line-end", "escapes", "unicode", "long", "password"],
)
def test_a_path_stays_one_field(start_box, target, logged):
    box = start_logging(start_box)
    read_answer(box.begin("a", "GET", target))
    fields = next_line(box)
    assert (fields["client"], fields["path"]) == ("a", logged)
