"""numctl run ls, rm and export, and through them libnumd's functions for runs."""

import re
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from owners import HOST, PROCESS, Owner, weights_at
from safetensors.numpy import load_file
from snapshot_files import wait_until


@pytest.fixture
def daemon(keeping):
    return keeping("--disk-quota", "1MiB")


@pytest.fixture
def owner(client, daemon):
    """Its claims end before the client is cleared."""
    fresh = Owner(daemon, client.name)
    yield fresh
    fresh.leave()


@pytest.fixture
def file(tmp_path_factory):
    return tmp_path_factory.mktemp("exports") / "out.safetensors"


def rows_of(printed):
    """Each row's cells by their headings, which also shows that the columns line up."""
    heading, *lines = printed.splitlines()
    starts = [found.start() for found in re.finditer(r"\S+", heading)]
    spans = list(zip(heading.split(), starts, [*starts[1:], None], strict=True))
    return [{name: line[start:end].rstrip() for name, start, end in spans} for line in lines]


def test_ls_shows_who_has_each_run_and_where_it_lies(client, numctl, owner):
    assert numctl("run", "ls").stdout == ""
    owner.open("lr0.1").take(7, "lr0.1", disk=False)
    client.zeros("runs/lr0.1/scratch", 2048, "u8")
    owner.open("done").take(3, "done")
    owner.expect("DELETE", "runs/done/owner")
    wait_until(lambda: owner.steps("done", "disk"))
    client.define_optimizer("tuning", "sgd", [client.zeros("w", 256, "f32")]).step({"w": [1] * 256})

    listed = numctl("run", "ls")
    done, live, optimizer = rows_of(listed.stdout)
    assert listed.stderr == ""
    assert live.pop("MEMORY").endswith("iB")
    assert live == {
        "NAME": "lr0.1",
        "KIND": "run",
        "STEP": "7",
        "OWNER": f"{HOST}:{PROCESS}",
        "DEVICE": "2 KiB",
        "DISK": "-",
    }
    assert re.fullmatch(r"idle \d+ s", done["OWNER"])
    assert (done["DEVICE"], done["DISK"][-3:]) == ("-", "KiB")
    assert [optimizer[key] for key in ("NAME", "KIND", "STEP")] == ["tuning", "optimizer", "1"]


def test_ls_shows_ranks_and_why_a_write_failed(numctl, owner):
    owner.expect("PUT", f"owners/{owner.id}", host="größe", process=1)
    owner.open("alone")
    for rank, size in enumerate((10, 1 << 19)):
        owner.open("team", rank=rank).take(1, "team", rank=rank, size=size, disk=True)
    wait_until(lambda: "error" in owner.describe("team", rank=1))

    listed = numctl("run", "ls")
    rows = [(row["NAME"], row["RANK"], row["DEVICE"]) for row in rows_of(listed.stdout)]
    assert rows == [("alone", "-", "-"), ("team", "0", "-"), ("team", "1", "-")]
    assert re.fullmatch(r"numctl: warning: team, rank 1: .*--disk-quota\n", listed.stderr)


def test_rm_frees_everything_unless_it_is_in_use(client, numctl, owner, tmp_path):
    for rank in range(2):
        owner.open("team", rank=rank).take(1, "team", rank=rank)
    owner.flush()
    client.define_optimizer("tuning", "sgd", [client.zeros("torch/tuning/w", 4, "f32")])
    assert HOST in numctl("run", "rm", "team", status=1).stderr
    assert "slash" in numctl("run", "rm", "team/owner", status=1).stderr
    assert owner.steps("team", "disk") == [1]

    owner.leave()
    numctl("run", "rm", "team", "tuning")
    assert (owner.listing(), client.buffers()) == ({}, [])
    assert not list(tmp_path.glob("runs/*/*"))
    assert "not_found" in numctl("run", "rm", "team", status=1).stderr


def test_export_gives_a_step_or_a_part(numctl, owner, file):
    owner.open()
    for step in (1, 2):
        owner.take(step, tensors={"model/w": weights_at(step), "a & b/n": np.array([step])})

    done = numctl("run", "export", "run", file)
    assert (done.stdout, done.stderr) == ("exported step 2 of run\n", "")
    assert set(load_file(file)) == {"model/w", "a & b/n"}
    numctl("run", "export", "run", file, "--step", "1", "--part", "model")
    assert {key: w.tolist() for key, w in load_file(file).items()} == {"w": weights_at(1).tolist()}
    numctl("run", "export", "run", file, "--part", "a & b")
    assert load_file(file)["n"].tolist() == [2]


def test_export_says_what_the_file_lacks(numctl, owner, file):
    tensors = dict.fromkeys(("model/w", "ema/w", "model2/w"), weights_at(0))
    omitted = ["model2/x", "model/\x1b[2J", "model/b"]
    for rank in (2, 3):
        metadata = {"omitted": omitted, "sharded": ["ema"]}
        owner.open(rank=rank).take(rank, rank=rank, tensors=tensors, metadata=metadata)

    said = numctl("run", "export", "run", file).stderr
    assert "lacks 3 frozen tensors" in said and 'shard of "ema"' in said
    said = numctl("run", "export", "run", file, "--part", "model").stderr
    assert r'lacks 2 frozen tensors, such as "\u001b[2J"' in said and "shard" not in said
    assert "rank" in numctl("run", "export", "run", file, "--part", "ema", status=1).stderr
    done = numctl("run", "export", "run", file, "--part", "ema", "--rank", "3")
    assert (done.stdout, done.stderr) == ("exported step 3 of run\n", "")


def test_a_failed_export_leaves_the_file(client, numctl, owner, file):
    owner.open().take(5, size=1 << 20, disk=False)
    client.define_optimizer("tuning", "sgd", [client.zeros("w", 4, "f32")])
    file.write_text("precious")
    for words, cause in [
        (["run", file, "--step", "4"], "only of 5"),
        (["run", file, "--part", "modle"], "are: model"),
        (["run", file, "--rank", "1"], "no rank 1"),
        (["other", file], "no run named"),
        (["tuning", file], "numctl optimizer export"),
        (["run", file / "under"], "cannot write"),
    ]:
        assert cause in numctl("run", "export", *words, status=1).stderr
    numctl("run", "export", "run", file, "--step", "-1", status=2)
    numctl("run", "ls", "--part", "model", status=2)
    assert [path.read_text() for path in file.parent.iterdir()] == ["precious"]
    owner.expect("DELETE", "runs/run")


def test_run_alone_names_its_commands(numctl):
    assert "numctl run ls|rm|export\n" in numctl("run", status=2).stderr


def test_a_live_run_can_be_exported(numctl, owner, file):
    done = threading.Event()

    def train():
        step = 1
        while not done.is_set():
            owner.take(step := step + 1, disk=False)

    owner.open().take(1)
    with ThreadPoolExecutor(1) as pool:
        training = pool.submit(train)
        try:
            for _ in range(10):
                step = int(numctl("run", "export", "run", file).stdout.split()[2])
                assert np.array_equal(load_file(file)["model/w"], weights_at(step))
        finally:
            done.set()
    training.result()
