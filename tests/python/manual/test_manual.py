"""Every fenced block of the README and of docs/ is run here, or is listed with the reason."""

from contextlib import closing

import pytest
import torch
from daemons import ROOT
from manual_blocks import PAGES, Block, blocks_of, is_as_shown
from manual_reader import Reader

pytest.register_assert_rewrite("manual_walks")

from manual_walks import WALKS  # noqa: E402

# For each page, words that only one of its blocks holds, and the test that runs that block, or why
# none here does.
LISTED = {
    "README.md": {
        "scripts/demo": "scripts/test runs that, and this suite",
        "cmake -S . -B build": "scripts/test builds so",
    },
    "docs/guide/python.md": {
        "pip install": "deploy/test_packages.py",
    },
    "docs/operate/install.md": dict.fromkeys(
        [
            *("cpack", "cmake --install", "systemctl enable", "NUMD_LISTEN"),
            *("pkg-config", "find_package", "git+file", "pip wheel"),
        ],
        "deploy/test_packages.py",
    ),
    "docs/operate/containers.md": {
        "docker build": "scripts/test-images does the same with buildah",
        "openssl rand": "deploy/test_container_files.py",
        "docker compose": "it needs an engine",
        "kubectl": "it needs a cluster",
    },
    "docs/operate/monitoring.md": {
        "scrape_configs": "deploy/test_metrics.py",
        "groups:": "deploy/test_metrics.py",
        "histogram_quantile": "deploy/test_metrics.py",
        "peer=": "deploy/test_request_log.py",
    },
    "docs/operate/scaling.md": {
        "--device": "deploy/test_haproxy.py",
        "haproxy -f": "deploy/test_haproxy.py",
        "# client": "deploy/test_haproxy.py",
        "cluster.local": "deploy/test_haproxy.py",
        "numd.Cluster": "deploy/test_cluster.py",
        "torchrun": "deploy/test_sharded_training.py",
    },
    "docs/internals/architecture.md": dict.fromkeys(
        [
            *("} nd_scale_task;", "(*scale)", "ND_MATH", "scale_chunk", "launch_items"),
            *("ND_LOWER", "launch_checked_items", "nd_check_input"),
            *("nd_plan_output", '.name = "scale"', "scale?factor"),
        ],
        "it changes the source, so it is followed by hand",
    ),
    "docs/internals/testing.md": {
        "compute-sanitizer --tool": "it needs a GPU and many minutes, so it is run by hand",
        "pytest tests/python/faults": "scripts/test runs it",
        "-max_total_time=600": "scripts/test runs each fuzzer, for seconds",
    },
}


def blocks_to_run(page):
    listed = LISTED.get(page, {})
    return [block for block in blocks_of(page) if not any(words in block.text for words in listed)]


@pytest.fixture
def read(tmp_path, monkeypatch):
    """read(blocks) gives a Reader in an empty folder, for a with statement."""
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    # On tensors this small, teams of threads would only wait for each other.
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield lambda blocks: closing(Reader(blocks, monkeypatch))
    torch.set_num_threads(threads)


@pytest.mark.parametrize("page", [p for p in PAGES if blocks_to_run(p)])
def test_page(page, read):
    with read(blocks_to_run(page)) as reader:
        if page in WALKS:
            WALKS[page](reader)
        reader.run()


def test_each_listing_excuses_one_block():
    for page, listed in LISTED.items():
        for words, reason in listed.items():
            assert sum(words in block.text for block in blocks_of(page)) == 1, (page, words)
            if reason.endswith(".py"):
                source = (ROOT / "tests/python" / reason).read_text()
                assert f'"{words}"' in source, f"{reason} does not ask for {words}"


def test_each_walk_has_a_page():
    assert WALKS.keys() <= set(PAGES)


def test_no_fence_is_overlooked():
    for page in PAGES:
        lines = (ROOT / page).read_text(encoding="utf-8").splitlines()
        fences = sum(line.lstrip(" >-").startswith(("```", "~~~")) for line in lines)
        assert fences == 2 * len(blocks_of(page)), page


@pytest.mark.parametrize(
    ("language", "text", "complaint"),
    [
        ("yaml", "a: 1\n", "neither run nor listed"),
        ("sh", "false\ntrue\n", "ended with 1"),
        ("sh", "curl localhost:7878/v1/buffers/none\n", "not_found"),
        ("console", "$ echo one\ntwo\n", "shows"),
        ("c", "int main(void) { return 3; }\n", "ended with 3"),
    ],
)
def test_a_wrong_block_fails(read, language, text, complaint):
    block = Block("README.md", 1, language, text)
    with read([block]) as reader, pytest.raises(AssertionError, match=complaint):
        reader.run()


def test_comparing_output():
    assert is_as_shown('{"x": [2.4999999, 3],\n "y": 1}', '{"x": [2.5, 3], …}')
    for printed in ("[2.51, 3]", "[-2.5, 3]", "[NaN, 3]", "[2.5, 4]", "[2.5, 3] and more"):
        assert not is_as_shown(printed, "[2.5, 3]")
