"""What cmake makes of the toolkits and libraries that other machines have."""

import re

import pytest
from daemons import BUILD, ROOT
from programs import find, needs, run

pytestmark = needs("cmake")


@pytest.fixture
def configure(tmp_path):
    """configure(*options) gives what cmake prints, with its lines joined."""
    if not (BUILD / "CMakeCache.txt").exists():
        pytest.skip("needs the machine that numd was built on, which has the libraries' headers")

    def run_cmake(*options, status=0, **variables):
        command = ["cmake", "-S", ROOT, "-B", tmp_path / "build", "-DNUMD_TESTS=OFF", *options]
        return " ".join(run(*command, status=status, variables=variables).split())

    return run_cmake


@pytest.fixture
def architectures(tmp_path):
    """architectures(version, processor) gives the default list."""

    def choose(version, processor):
        (tmp_path / "choose.cmake").write_text(
            f'include("{ROOT}/cmake/CudaArchitectures.cmake")\n'
            f"numd_default_architectures({version} {processor} chosen)\n"
            'message("${chosen}")\n'
        )
        return run("cmake", "-P", tmp_path / "choose.cmake").strip().split(";")

    return choose


@pytest.mark.parametrize(
    ("version", "reason"),
    [("11.5", "is of CUDA 11.5, and numd needs 12.0"), ("12.4", "cannot compile a test program")],
)
def test_an_unfit_toolkit_is_explained(configure, tmp_path, version, reason):
    nvcc = tmp_path / "nvcc"
    nvcc.write_text(f'#!/bin/sh\necho "Cuda compilation tools, release {version}, V{version}.1"\n')
    nvcc.chmod(0o755)
    assert f"CPU back end only, because {nvcc} {reason}" in configure(CUDACXX=str(nvcc))
    printed = configure("-DNUMD_CUDA=ON", status=1, CUDACXX=str(nvcc))
    assert f"NUMD_CUDA is ON, but {nvcc} {reason}" in printed


def test_an_old_library_is_named(configure, tmp_path):
    (tmp_path / "libcurl.pc").write_text("Name: libcurl\nDescription: old\nVersion: 7.79.1\n")
    printed = configure("-DNUMD_CUDA=OFF", status=1, PKG_CONFIG_PATH=str(tmp_path))
    assert "7.79.1" in printed and "7.80" in printed


def test_architectures_follow_the_toolkit_and_the_processor(architectures):
    assert architectures("12.6", "x86_64") == ["80-real", "90"]
    assert {"100-real", "120-real"} < set(architectures("12.8", "x86_64"))
    assert "87-real" in architectures("12.0", "aarch64")


@needs("nvcc")
def test_the_installed_toolkit_knows_the_default_architectures(configure, architectures):
    version = re.search(r"release ([\d.]+)", run("nvcc", "--version"))[1]
    known = re.findall(r"sm_(\d+)", run("nvcc", "--list-gpu-code"))
    assert {name.removesuffix("-real") for name in architectures(version, "aarch64")} <= set(known)

    # The image's build passes an empty list unless it is given one.
    printed = configure("-DCMAKE_CUDA_ARCHITECTURES=", CUDACXX=find("nvcc"), CUDAARCHS="")
    chosen = architectures(version, run("uname", "-m").strip())
    assert f"CUDA back ends ({';'.join(chosen)})" in printed
