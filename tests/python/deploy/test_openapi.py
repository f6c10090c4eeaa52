"""/openapi.json is valid, and the daemon keeps to it whatever schemathesis sends."""

import json
import os
import subprocess
import sys
import urllib.request
from pathlib import Path

import pytest
from tenants import CLIENTS, TOKENS, start_box_fixture  # noqa: F401

# Whether a request is sound depends on shapes and buffers, of which a schema knows nothing. So the
# checks that every valid request succeeds, and that every other fails, are left out.
CHECKS = "not_a_server_error,status_code_conformance,content_type_conformance,"
CHECKS += "response_schema_conformance"
EXAMPLES = os.getenv("NUMD_TEST_EXAMPLES") or "3"


def fetch(daemon, path):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
        daemon.url + path
    ) as got:
        return json.load(got)


def test_it_is_valid_and_follows_the_tables(daemon):
    description = fetch(daemon, "/openapi.json")
    pytest.importorskip("openapi_spec_validator").validate(description)
    for op in fetch(daemon, "/v1/ops")["ops"]:
        call = description["paths"][f"/v1/ops/{op['name']}"]["post"]
        keys = call["requestBody"]["content"]["application/json"]["schema"]["properties"]
        wanted = {each["name"] for each in op["inputs"] + op["arguments"]}
        assert set(keys) == wanted | {"store", "ttl"}
    algorithms = [each["name"] for each in fetch(daemon, "/v1/optimizers")["algorithms"]]
    assert description["components"]["schemas"]["Algorithm"]["enum"] == algorithms


@pytest.mark.large
def test_schemathesis_finds_no_failure_and_no_mismatch(start_box, tmp_path):
    pytest.importorskip("schemathesis")
    # A quota below --memory makes what is too large the caller's fault (403), not the daemon's.
    box = start_box(clients={"ops": CLIENTS["ops"] | {"memory": "4MiB"}})
    command = [sys.executable, "-m", "schemathesis.cli", "run", f"{box.daemon.url}/openapi.json"]
    command += ["--header", f"Authorization: Bearer {TOKENS['ops']}", "--checks", CHECKS]
    command += ["--phases", "fuzzing", "--max-examples", EXAMPLES, "--seed", "1"]
    command += ["--suppress-health-check", "all", "--generation-database", "none"]
    hooks = {"SCHEMATHESIS_HOOKS": str(Path(__file__).with_name("binary_bodies.py"))}
    done = subprocess.run(
        command, cwd=tmp_path, env=os.environ | hooks, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stdout + done.stderr
