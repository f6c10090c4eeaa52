"""/openapi.json is valid, and the daemon keeps to it whatever schemathesis sends."""

import io
import json
import os
import subprocess
import sys
import urllib.request
from pathlib import Path

import pytest
from programs import run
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
        if "upper" in keys:
            assert keys["check"]["description"].endswith("; by default true")
            assert "default" not in str(keys["upper"])
    algorithms = [each["name"] for each in fetch(daemon, "/v1/optimizers")["algorithms"]]
    assert description["components"]["schemas"]["Algorithm"]["enum"] == algorithms


def test_parameters_follow_the_routes(daemon):
    description = fetch(daemon, "/openapi.json")

    def parameters(method, path):
        shared = description["components"]["parameters"]
        listed = description["paths"][path][method]["parameters"]
        found = [shared[each["$ref"].split("/")[-1]] if "$ref" in each else each for each in listed]
        return {each["name"]: each for each in found}

    usual = {"X-Numd-Client", "If-Match", "If-None-Match"}
    staging = {"X-Numd-Staging", "X-Numd-Staged-Bytes"}
    keys = {"dtype", "shape", "zeros", "ttl", "mappable", "move"}
    assert set(parameters("put", "/v1/buffers/{name}")) == usual | keys | staging
    assert parameters("patch", "/v1/buffers/{name}")["offset"]["required"]
    assert set(parameters("delete", "/v1/jobs/{id}")) == usual | {"cancel"}
    assert set(parameters("post", "/v1/programs")) == usual | {"Prefer"} | staging
    assert not parameters("get", "/v1/clients")
    assert description["paths"]["/healthz"]["get"]["security"] == []
    # A path would be left empty if the template named a route that the daemon lacks.
    assert all(set(item) - {"parameters"} for item in description["paths"].values())


@pytest.mark.large
def test_a_generated_client_has_every_op_and_calls_them(client, daemon, tmp_path, monkeypatch):
    pytest.importorskip("openapi_python_client")
    (tmp_path / "numd.json").write_text(json.dumps(fetch(daemon, "/openapi.json")))
    (tmp_path / "unformatted.yaml").write_text("post_hooks: []")
    command = [sys.executable, "-m", "openapi_python_client", "generate", "--path", "numd.json"]
    run(*command, "--meta", "none", "--config", "unformatted.yaml", cwd=tmp_path)
    methods = {path.stem for path in tmp_path.glob("numd_client/api/*/*.py")}
    ops = {op["name"].replace("_", "") for op in fetch(daemon, "/v1/ops")["ops"]}
    assert ops | {"putbuffer", "step", "infer"} <= {name.replace("_", "") for name in methods}

    monkeypatch.syspath_prepend(tmp_path)
    from numd_client import Client, models, types
    from numd_client.api.buffers import put_buffer
    from numd_client.api.linear_algebra import cholesky, spd_solve
    from numd_client.api.sparse_rows import block_topk

    with Client(daemon.url, httpx_args={"trust_env": False}) as generated:
        calling = {"client": generated, "x_numd_client": client.name}
        raw = types.File(io.BytesIO(bytes([1, 2, 3])))
        put_buffer.sync("raw", **calling, body=raw, dtype=models.Dtype.U8, shape="3")
        matrix = models.CholeskyJsonBody(a=[[4, 2], [2, 5]])
        assert cholesky.sync(**calling, body=matrix, upper=True).factor.data == [[2, 1], [0, 2]]
        singular = models.SpdSolveJsonBody(a=[[2, 2], [2, 2]], b=[1, 2])
        error = spd_solve.sync(**calling, body=singular).error
        assert (error.code, error.index, error.failed) == ("singular", 0, 1)
        # k excludes density, whose default must therefore not be sent.
        values = models.BlockTopkJsonBody(x=[1, -7, 2], topk_block=3, k=1)
        assert block_topk.sync(**calling, body=values).indices.data == [1]
    assert client.get("raw").tolist() == [1, 2, 3]


@pytest.mark.large
def test_schemathesis_finds_no_failure_and_no_mismatch(start_box, tmp_path):
    pytest.importorskip("schemathesis")
    # A quota below --memory makes what is too large the caller's fault (403), not the daemon's.
    # An owner's request with wait=true is held until its timeout.
    box = start_box("--owner-timeout", "1", clients={"ops": CLIENTS["ops"] | {"memory": "4MiB"}})
    command = [sys.executable, "-m", "schemathesis.cli", "run", f"{box.daemon.url}/openapi.json"]
    command += ["--header", f"Authorization: Bearer {TOKENS['ops']}", "--checks", CHECKS]
    command += ["--phases", "fuzzing", "--max-examples", EXAMPLES, "--seed", "1"]
    command += ["--suppress-health-check", "all", "--generation-database", "none"]
    hooks = {"SCHEMATHESIS_HOOKS": str(Path(__file__).with_name("binary_bodies.py"))}
    done = subprocess.run(
        command, cwd=tmp_path, env=os.environ | hooks, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stdout + done.stderr
