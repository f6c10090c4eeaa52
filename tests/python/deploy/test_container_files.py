"""The files in docker/, as far as they can be tried without an engine."""

import shutil
import sys
from contextlib import closing
from http.client import HTTPConnection

import pytest
from daemons import PATIENCE_SECONDS, ROOT
from manual_blocks import example
from programs import UNPACKED, needs, run

yaml = pytest.importorskip("yaml")

DOCKER = ROOT / "docker"
CURL_CANNOT_CONNECT = 7


@pytest.fixture
def project(tmp_path):
    """A copy of docker/, with the secrets that the manual makes."""
    shutil.copytree(DOCKER, tmp_path / "docker", ignore=shutil.ignore_patterns("secrets"))
    run("bash", "-ec", example("docs/operate/containers.md", "openssl rand"), cwd=tmp_path)
    return tmp_path / "docker"


def status_of(daemon, path):
    address = daemon.url.removeprefix("http://")
    with closing(HTTPConnection(address, timeout=PATIENCE_SECONDS)) as connection:
        connection.request("GET", path, headers={"Host": "10.0.0.5:7878"})
        return connection.getresponse().status


@needs("hadolint")
def test_hadolint_finds_nothing():
    assert run("hadolint", "--failure-threshold", "style", DOCKER / "Dockerfile") == ""


@needs("docker-compose")
def test_compose_accepts_the_file(project):
    variables = {"PYTHONPATH": UNPACKED / "lib/python3/dist-packages", "NUMD_GPU": "3"}
    command = ["docker-compose", "-f", project / "compose.yaml", "--profile", "train", "config"]
    services = yaml.safe_load(run(*command, variables=variables))["services"]
    for name in ("numd", "trainer"):
        (card,) = services[name]["deploy"]["resources"]["reservations"]["devices"]
        assert card["device_ids"] == ["3"]


@pytest.mark.large
def test_the_composed_trainer_maps_its_weights_and_outlasts_a_restart(
    project, start_daemon, monkeypatch
):
    pytest.importorskip("torch")
    compose = yaml.safe_load((project / "compose.yaml").read_text())
    numd, trainer = compose["services"]["numd"], compose["services"]["trainer"]
    mounts = {f"/run/secrets/{k}": project / v["file"] for k, v in compose["secrets"].items()}
    mounts |= {
        "/run/numd/map.sock": project / "map",
        "/opt/numd/trainer.py": project / "trainer.py",
    }

    with monkeypatch.context() as inside:
        for name, value in numd["environment"].items():
            inside.setenv(name, str(mounts[value]))
        daemon = start_daemon("--state-dir", project / "state")
        command = [sys.executable, *(mounts[word] for word in trainer["command"][1:])]
        printed = run(*command, variables={"NUMD_URL": daemon.url, "OMP_NUM_THREADS": "1"})
        assert "step 200, loss 0.00" in printed
        daemon.restart()

    with daemon.client("trainer", token=mounts["/run/secrets/token"].read_text().strip()) as client:
        assert client.optimizer("line").steps == 200
        assert client.get("torch/line/weight") == pytest.approx(1, abs=0.05)


def test_kubernetes_accepts_the_manifests():
    schemas = pytest.importorskip("kubernetes_validate")
    for manifest in yaml.safe_load_all((DOCKER / "kubernetes.yaml").read_text()):
        assert schemas.validate(manifest, schemas.latest_version(), strict=True)
    manifest["spec"]["replica"] = 1
    with pytest.raises(schemas.ValidationError):
        schemas.validate(manifest, schemas.latest_version(), strict=True)


def test_a_pod_has_tokens_and_its_probes_need_none(project, start_daemon, monkeypatch):
    *_, stateful = yaml.safe_load_all((DOCKER / "kubernetes.yaml").read_text())
    (container,) = stateful["spec"]["template"]["spec"]["containers"]
    (mount,) = (each for each in container["volumeMounts"] if each["name"] == "clients")
    for each in container["env"]:
        value = each["value"].replace(mount["mountPath"], str(project / "secrets"))
        monkeypatch.setenv(each["name"], value)
    daemon = start_daemon()
    assert status_of(daemon, "/v1/info") == 401
    with daemon.client("ops", token=(project / "secrets/ops.token").read_text().strip()) as admin:
        assert admin.info()["client"] == "ops"
    for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
        assert status_of(daemon, container[probe]["httpGet"]["path"]) == 200


@needs("curl")
@pytest.mark.parametrize("host", ["127.0.0.1", "0.0.0.0", "unix"])
def test_the_health_check_follows_the_address(host, start_daemon, tmp_path):
    if host == "unix":
        address = f"unix:{tmp_path}/socket"
        daemon = start_daemon("--listen", address)
    else:
        daemon = start_daemon()
        address = f"{host}:{daemon.url.rpartition(':')[2]}"
    assert "ok" in run(DOCKER / "healthcheck", variables={"NUMD_LISTEN": address})
    daemon.stop()
    run(DOCKER / "healthcheck", variables={"NUMD_LISTEN": address}, status=CURL_CANNOT_CONNECT)
