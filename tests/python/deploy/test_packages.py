"""What docs/operate/install.md installs works outside the checkout, by its own commands."""

import os
import shutil
import sys
from pathlib import Path

import pytest
from daemons import BUILD, ROOT
from manual_blocks import example
from programs import before, needs, run
from tenants import TOKENS, start_box_fixture  # noqa: F401

ROOT_OF_TWO = "1.41421"  # the last element of the factor
SHELL = ("bash", "-e", "-o", "pipefail", "-c")

needs_the_build_tree = pytest.mark.skipif(
    not (BUILD / "server/cmake_install.cmake").exists(), reason="needs the whole build folder"
)


def commands(words):
    return example("docs/operate/install.md", words).replace("sudo ", "")


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    """Installed to, as usr/local of a root of its own."""
    folder = tmp_path_factory.mktemp("installed")
    (folder / "build").symlink_to(BUILD.resolve())
    local = folder / "usr/local"
    run(*SHELL, commands("cmake --install").replace("/usr/local", str(local)), cwd=folder)
    return local


def assert_programs_factorize(start_daemon, prefix):
    daemon = start_daemon(program=prefix / "bin/numd")
    numctl = prefix / "bin/numctl"
    assert ROOT_OF_TWO in run(numctl, "--url", daemon.url, "cholesky", "-", input="4,2\n2,3\n")
    assert str(BUILD.resolve()) not in run("ldd", numctl, prefix / "bin/numd")


@needs("cmake")
@needs_the_build_tree
class TestInstalled:
    def test_the_programs(self, prefix, start_daemon):
        assert_programs_factorize(start_daemon, prefix)

    def test_pkg_config(self, prefix, daemon, tmp_path):
        shutil.copy(Path(__file__).with_name("factorize.c"), tmp_path)
        (library,) = prefix.glob("lib*/**/libnumd.so")
        variables = {"PKG_CONFIG_PATH": library.parent / "pkgconfig"}
        run(*SHELL, commands("pkg-config"), variables=variables, cwd=tmp_path)
        libraries = before("LD_LIBRARY_PATH", library.parent)
        variables = {"LD_LIBRARY_PATH": libraries, "NUMD_URL": daemon.url}
        assert run(tmp_path / "factorize", variables=variables).strip() == ROOT_OF_TWO

    def test_find_package(self, prefix, daemon, tmp_path):
        shutil.copy(Path(__file__).with_name("factorize.c"), tmp_path)
        start = "cmake_minimum_required(VERSION 3.22)\nproject(user C)\n"
        (tmp_path / "CMakeLists.txt").write_text(start + commands("find_package"))
        run("cmake", "-S", ".", "-B", "out", f"-DCMAKE_PREFIX_PATH={prefix}", cwd=tmp_path)
        run("cmake", "--build", "out", cwd=tmp_path)
        printed = run(tmp_path / "out/factorize", variables={"NUMD_URL": daemon.url})
        assert printed.strip() == ROOT_OF_TWO

    @needs("man")
    @pytest.mark.parametrize("program", ["numd", "numctl"])
    def test_a_man_page_has_all_of_the_help(self, prefix, program):
        path = prefix / f"share/man/man1/{program}.1"
        page = run("man", "--warnings", "-l", path, variables={"MANWIDTH": "400", "LC_ALL": "C"})
        assert "warning" not in page
        helped = set(run(program, "--help").split()[1:])
        assert {word for word in helped if word.startswith("--")} <= set(page.split())

    @needs("systemd-analyze")
    def test_systemd_accepts_the_unit(self, prefix):
        unit = prefix / "lib/systemd/system/numd.service"
        assert f'ExecStart="{prefix}/bin/numd"' in unit.read_text()
        # An unknown key is only a warning.
        assert "numd.service" not in run("systemd-analyze", "verify", "--man=no", unit)

    def test_the_service_does_not_fall_back_to_the_cpu(self, prefix):
        backend = "cuda" if "cublas" in run("ldd", prefix / "bin/numd") else "cpu"
        unit = prefix / "lib/systemd/system/numd.service"
        assert f"Environment=NUMD_BACKEND={backend}" in unit.read_text().splitlines()

    @needs("systemctl", "systemd-sysusers")
    @pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to own the files of users")
    def test_enabling_the_service(self, prefix):
        root = prefix.parents[1]
        (root / "etc").mkdir()
        for line in commands("systemctl enable").splitlines():
            run(*line.partition("#")[0].split(), f"--root={root}")
        assert "numd:x:" in (root / "etc/passwd").read_text()
        assert (root / "etc/systemd/system/multi-user.target.wants/numd.service").is_symlink()


def test_the_services_settings(start_box, start_daemon, monkeypatch):
    config = start_box().config
    for line in commands("NUMD_LISTEN").replace("/etc/numd/clients.json", str(config)).split():
        monkeypatch.setenv(*line.split("="))
    with start_daemon().client("a", token=TOKENS["a"]) as client:
        assert client.info()["client"] == "a"


@needs("cpack", "dpkg-shlibdeps", "file")
@needs_the_build_tree
def test_the_debian_package(start_daemon, tmp_path):
    """Only unpacked here. scripts/test-images installs it."""
    (tmp_path / "build").symlink_to(BUILD.resolve())
    packing, installing = commands("cpack").splitlines()
    run(*SHELL, packing, cwd=tmp_path)
    (package,) = tmp_path.glob(installing.split()[-1])
    depends = run("dpkg-deb", "--field", package, "Depends")
    assert all(name in depends for name in ["libmicrohttpd", "libarchive", "zlib1g"])

    run("dpkg-deb", "--extract", package, tmp_path / "root")
    prefix = tmp_path / "root/usr"
    assert 'ExecStart="/usr/bin/numd"' in (prefix / "lib/systemd/system/numd.service").read_text()
    assert_programs_factorize(start_daemon, prefix)


@pytest.fixture
def clone(tmp_path):
    """A repository of what the Python package is made from, as it is now."""
    folder = tmp_path / "clone"
    shutil.copytree(ROOT / "clients/python", folder / "clients/python")
    identity = "-c user.name=test -c user.email=test@localhost -c commit.gpgsign=false"
    run(*SHELL, f"git init && git add . && git {identity} commit -m package", cwd=folder)
    return folder


@needs("pip", "git", "hatchling")
@pytest.mark.parametrize(
    ("page", "words"),
    [
        ("operate/install", "pip wheel"),
        ("operate/install", "git+file"),
        ("guide/python", "pip install"),
    ],
)
def test_pip(page, words, clone, daemon, tmp_path):
    site = tmp_path / "site"
    # No index is asked: hatchling and NumPy are this environment's. To pip, 0 turns isolation off.
    offline = {"PIP_NO_INDEX": "1", "PIP_NO_DEPS": "1", "PIP_NO_BUILD_ISOLATION": "0"}
    variables = offline | {"PIP_TARGET": site, "PIP_NO_CACHE_DIR": "1"}
    text = example(f"docs/{page}.md", words).replace("/srv/numd", str(clone))
    run(*SHELL, text, variables=variables, cwd=clone)
    shutil.rmtree(clone)

    script = "import numd; print(numd.__file__, numd.Client().cholesky([[4, 2], [2, 3]]))"
    variables = {"PYTHONPATH": site, "NUMD_URL": daemon.url}
    printed = run(sys.executable, "-c", script, variables=variables, cwd=tmp_path)
    assert printed.startswith(str(site)) and ROOT_OF_TWO in printed
    assert (site / "numd/py.typed").exists() and list(site.glob("numd-*/licenses/LICENSE"))
