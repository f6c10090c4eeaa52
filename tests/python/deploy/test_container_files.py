"""The files in docker/, as far as they can be tried without an engine."""

import os
import shutil
import signal
import subprocess
import sys
from contextlib import closing
from http.client import HTTPConnection

import containers
import pytest
from daemons import PATIENCE_SECONDS, ROOT, innermost
from manual_blocks import example
from programs import ENVIRONMENT, UNPACKED, needs, run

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


@pytest.fixture
def trainer(project, monkeypatch):
    """The compose file's trainer as a command. Daemons get the file's settings from now on."""
    pytest.importorskip("torch")
    compose = yaml.safe_load((project / "compose.yaml").read_text())
    mounts = {f"/run/secrets/{k}": project / v["file"] for k, v in compose["secrets"].items()}
    mounts |= {
        "/run/numd/map.sock": project / "map/socket",
        "/opt/numd/trainer.py": project / "trainer.py",
    }
    for volume in ("map", "state", "tmp"):
        (project / volume).mkdir()
    for name, value in compose["services"]["numd"]["environment"].items():
        monkeypatch.setenv(name, str(mounts[value]))
    words = compose["services"]["trainer"]["command"][1:]
    return [sys.executable, *(mounts[word] for word in words)]


def train(trainer, daemon):
    return run(*trainer, variables={"NUMD_URL": daemon.url, "OMP_NUM_THREADS": "1"}).splitlines()


@pytest.mark.large
def test_the_composed_trainer_maps_its_weights_and_outlasts_a_restart(
    project, trainer, start_daemon
):
    daemon = start_daemon("--state-dir", project / "state")
    last = train(trainer, daemon)[-1]
    assert last.startswith("trained for 1000 steps")
    assert float(last.split()[-1]) < 0.01
    daemon.restart()
    rerun = train(trainer, daemon)
    assert rerun[-1] == last
    assert not [line for line in rerun if line.startswith("step ")]


@needs("unshare", "nsenter", "setpriv", "ip")
@pytest.mark.large
def test_a_killed_trainer_carries_on_from_another_container(project, trainer, start_daemon):
    if refusal := containers.refusal(project / "tmp"):
        pytest.skip(f"this machine does not allow it: {refusal}")
    plain = start_daemon()
    expected = train(trainer, plain)
    plain.stop()

    launcher = containers.first(writable=[project / "state", project / "map"])
    daemon = start_daemon(
        *("--state-dir", project / "state", "--listen", "0.0.0.0:0"), launcher=launcher
    )

    def start_trainer(subnet):
        beside, address = containers.beside(daemon.pid, subnet, project / "tmp")
        variables = {"NUMD_URL": daemon.url.replace("0.0.0.0", address), "OMP_NUM_THREADS": "1"}
        variables |= {"TMPDIR": str(project / "tmp"), "no_proxy": "*"}
        return subprocess.Popen(
            [*beside, *trainer], stdout=subprocess.PIPE, text=True, env=ENVIRONMENT | variables
        )

    with start_trainer(subnet=1) as first:
        assert [first.stdout.readline().strip() for _ in range(2)] == expected[:2]
        os.kill(innermost(first.pid), signal.SIGKILL)
    with start_trainer(subnet=2) as second:
        rerun = second.communicate(timeout=PATIENCE_SECONDS)[0].splitlines()
    assert second.returncode == 0
    assert 1 < len(rerun) < len(expected)
    assert rerun == expected[-len(rerun) :]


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
