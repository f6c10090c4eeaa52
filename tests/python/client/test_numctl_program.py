"""numctl program: a program's file, its inputs from other files, and what comes back."""

import gzip
import json
import subprocess
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from snapshot_files import wait_until

A = np.array([[4.0, 2], [2, 10]])
B = np.array([8.0, 22])
CALLS = [
    {"op": "cholesky", "a": "a", "as": "l"},
    {"op": "cholesky_solve", "factor": "l", "b": "b", "as": "x"},
]
SOLVE = {"calls": CALLS, "return": ["x"]}
WHOLE = {"inputs": {"a": A.tolist(), "b": B.tolist()}, **SOLVE}
LABELLED = ",oak,elm\noak,4,2\nelm,2,10\n"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("a.npy", A)
    np.save("b.npy", B)


def saved(program, name="p.json"):
    Path(name).write_text(program if isinstance(program, str) else json.dumps(program))
    return name


def assert_solved(printed, wanted=(1, 2)):
    np.testing.assert_allclose([float(word) for word in printed.split()], wanted, rtol=1e-6)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("name", ["p.json", "p.txt", "p.json.gz", "-"])
def test_a_file_as_it_was_saved(numctl, encoding, name):
    data = (json.dumps(WHOLE, indent="\t") + "\n").replace("\n", "\r\n").encode(encoding)
    if name != "-":
        Path(name).write_bytes(gzip.compress(data) if name.endswith(".gz") else data)
    command = [*numctl.command, "program", name]
    assert_solved(subprocess.run(command, input=data, capture_output=True, check=True).stdout)


def test_inputs_from_files_buffers_and_scalars(numctl, client):
    client.put("resident", B)
    np.savez("both.npz", a=A, b=B)
    Path("b.csv").write_bytes(b"\xef\xbb\xbf8,22\r\n")
    for pairs in (
        ["a=a.npy", "b=b.csv"],
        ["a=both.npz", "b=both.npz"],
        ["a=both.npz:a", "b=@resident"],
        ["a=[[4, 2], [2, 10]]", "b=@resident"],
    ):
        assert_solved(numctl("program", saved(SOLVE), *pairs).stdout)
    square = {"calls": [{"op": "mul", "a": "s", "b": "s", "as": "y"}], "return": ["y"]}
    assert numctl("program", saved(square), "s=.5").stdout == "0.25\n"


def test_a_safetensors_file_holds_inputs_too(numctl):
    program = {"inputs": {"b": B.tolist()}, **SOLVE}
    save_file({"a": A}, "p.safetensors", {"numd": json.dumps(program)})
    assert_solved(numctl("program", "p.safetensors").stdout)
    data, command = Path("p.safetensors").read_bytes(), [*numctl.command, "program", "-"]
    assert_solved(subprocess.run(command, input=data, capture_output=True, check=True).stdout)
    numctl("program", "p.safetensors", "b=b.npy", "--dtype", "f32", "-o", "x.npy")
    assert np.load("x.npy").dtype == np.float32


def test_a_pair_replaces_the_files_own_input(numctl):
    np.save("half.npy", A / 2)
    save_file({"a": A, "b": B}, "p.safetensors", {"numd": json.dumps(SOLVE)})
    for file in (saved(WHOLE), "p.safetensors"):
        assert_solved(numctl("program", file, "a=half.npy").stdout, [2, 4])
        assert 'no input "A"' in numctl("program", file, "A=half.npy", status=1).stderr


def test_the_json_reaches_the_daemon_exactly(numctl):
    whole = {"dtype": "i64", "shape": [], "data": 2**53 + 1}
    odd = [[float("nan"), "-Infinity"], [1e-320, -0.0]]
    calls = [{"op": "cholesky", "a": "a", "upper": True, "check": False, "as": "l"}]
    program = {"inputs": {"whole": whole, "odd": odd}, "calls": calls, "return": ["whole", "odd"]}
    numctl("program", saved(program), "a=a.npy", "-o", "out.safetensors")
    out = load_file("out.safetensors")
    assert out["whole"].item() == 2**53 + 1
    assert repr(out["odd"].tolist()) == "[[nan, -inf], [1e-320, -0.0]]"


def test_outputs_come_in_the_order_of_return(numctl):
    file = saved(WHOLE | {"return": ["l.info", "l"]})
    assert numctl("program", file).stdout == "# l.info: i32 []\n0\n\n# l: f64 [2, 2]\n2 0\n1 3\n"
    assert numctl("program", file, "-o", "all.json").stderr == ""
    assert list(json.loads(Path("all.json").read_text())) == ["l.info", "l"]
    assert 'holds only "l.info"' in numctl("program", file, "-o", "first.npy").stderr
    assert np.load("first.npy") == 0


def test_storing(numctl, client):
    file = saved({"inputs": WHOLE["inputs"], "calls": CALLS, "store": {"l": "L", "x": "lost"}})
    assert numctl("program", file, "store.x=net/x.npy").stdout == ""
    assert [buffer.name for buffer in client.buffers()] == ["L", "net/x.npy"]
    assert client.get("L").tolist() == [[2, 0], [1, 3]]
    assert_solved(numctl("program", saved(WHOLE | {"ttl": 1000}), "store.l=L", "ttl=0.01").stdout)
    wait_until(lambda: client.buffers("L") == [])


@pytest.mark.parametrize("matrix", [LABELLED, LABELLED.replace("4,2", "4,")])
def test_labels_and_triangles_are_read_as_call_reads_them(numctl, matrix):
    pairs = [f"a={saved(matrix, 'a.csv')}", "b=" + saved("elm,22\noak,8\n", "b.csv")]
    wanted = numctl("call", "spd_solve", *pairs, "-o", "call.csv")
    assert numctl("program", saved(SOLVE), *pairs, "-o", "program.csv").stderr == wanted.stderr
    for name in ("call.csv", "program.csv"):
        labels, values = np.loadtxt(name, str, delimiter=",").T
        assert labels.tolist() == ["oak", "elm"]
        assert_solved(" ".join(values))


@pytest.mark.parametrize("op", [{"op": "cholesky"}, {"op": "spd_solve", "b": [[1], [1]]}])
@pytest.mark.parametrize(
    ("arguments", "report", "warning"),
    [
        ({"jitter": 0.5}, "jitter", "added up to 5 to the diagonal of 1 matrix"),
        ({"check": False}, "info", "1 matrix is not positive definite, and gave NaN"),
    ],
)
def test_a_rescue_is_warned_of_whatever_is_returned(numctl, client, op, arguments, report, warning):
    calls = [{"a": [[[4]], [[-1]]], "as": "y", **op, **arguments}]
    wanted = f"numctl: warning: y: {warning}\n"
    for names in (["y"], [f"y.{report}", "y"]):
        done = numctl("program", saved({"calls": calls, "return": names}), "-o", "y.safetensors")
        assert done.stderr == wanted and set(load_file("y.safetensors")) == set(names)
    done = numctl("program", saved({"calls": calls}), "store.y=kept")
    assert (done.stdout, done.stderr) == ("", wanted) and client.get("kept").size == 2
    assert "return" in numctl("program", "p.json", status=1).stderr


def test_jitter_that_is_not_needed_goes_unmentioned(numctl):
    for jitter in (0, 0.5):
        calls = [CALLS[0] | {"jitter": jitter, "check": False}, CALLS[1]]
        done = numctl("program", saved(WHOLE | {"calls": calls}))
        assert_solved(done.stdout)
        assert done.stderr == ""


def test_asymmetry_is_warned_of_unless_the_call_names_a_triangle(numctl):
    np.save("lower.npy", np.tril(A))
    save_file({"a": np.tril(A), "b": B}, "p.safetensors", {"numd": json.dumps(SOLVE)})
    for words in (["p.safetensors"], [saved(WHOLE), "a=lower.npy"]):
        done = numctl("program", *words)
        assert_solved(done.stdout)
        assert "a: element [0, 1] is 0, but was read as its mirror image, 2;" in done.stderr
    assert numctl("program", "p.safetensors", "a=a.npy").stderr == ""
    calls = [CALLS[0] | {"upper": False}, CALLS[1]]
    assert numctl("program", saved(WHOLE | {"calls": calls}), "a=lower.npy").stderr == ""


def test_one_right_side_cannot_be_in_two_orders(numctl):
    calls = [{"op": "spd_solve", "a": a, "b": "b", "as": f"x{a}"} for a in "pq"]
    file = saved({"calls": calls, "return": ["xq"]})
    pairs = [f"p={saved(LABELLED, 'p.csv')}", "b=" + saved("elm,22\noak,8\n", "b.csv")]
    assert numctl("program", file, *pairs, "q=p.csv").stdout.split()[::2] == ["oak", "elm"]
    saved(",elm,oak\nelm,10,2\noak,2,4\n", "q.csv")
    assert "labels differ" in numctl("program", file, *pairs, "q=q.csv", status=1).stderr


def test_a_failed_call_is_named_and_nothing_is_kept(numctl, client):
    np.save("bad.npy", -A)
    done = numctl("program", saved(WHOLE), "a=bad.npy", "store.x=x", "-o", "x.npy", status=1)
    assert done.stderr.startswith("numctl: call 0 (cholesky): ")
    assert done.stderr.endswith("(not_positive_definite)\n")
    assert client.buffers() == [] and not Path("x.npy").exists()


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "p.json: the file is empty"),
        ("\ufeff", "p.json: "),
        ('{"calls": [],\n "return" ["x"]}', "line 2"),
        ("[[4, 2], [2, 3]]", 'p.json: a program is a JSON object with "calls"'),
        ('{"inputs": [1], "calls": []}', '"inputs" is an object, not a list'),
        ('{"calls": {"a": [1]}, "return": 3}', "calls"),
        ('{"calls": [3, null, ["a"], {"op": 1}], "return": ["a"]}', "call 0"),
        (json.dumps(SOLVE), '"a"; supply that input'),
        (json.dumps(WHOLE | {"return": ["y"]}), 'its name from "as"'),
        (json.dumps(WHOLE | {"store": {"L": "l"}}), "{VALUE: BUFFER}"),
    ],
)
def test_a_bad_program_is_explained(numctl, text, words):
    assert words in numctl("program", saved(text), status=1).stderr


def test_other_mistakes(numctl):
    save_file({"a": A}, "a.safetensors")
    assert 'metadata key "numd"' in numctl("program", "a.safetensors", status=1).stderr
    assert "NAME=FILE" in numctl("program", "a.npy", status=1).stderr
    assert "absent.json: No such file" in numctl("program", "absent.json", status=1).stderr
    assert "twice" in numctl("program", saved(WHOLE), "a=a.npy", "a=@a", status=1).stderr
    assert "KEY=VALUE" in numctl("program", "p.json", "a.npy", status=2).stderr
    assert "does not take --upper" in numctl("program", "p.json", "--upper", status=2).stderr
    assert "program FILE [NAME=VALUE...]" in numctl("--help").stdout


@pytest.mark.large
def test_a_large_input_leaves_no_temporary(numctl, client):
    np.save("b.npy", np.tile(B[:, None], 1100_000))
    numctl("program", saved(SOLVE), "a=a.npy", "b=b.npy", "-o", "x.npy")
    assert np.abs(np.load("x.npy") - [[1], [2]]).max() < 1e-14
    assert client.buffers() == []


@pytest.mark.parametrize(
    "words",
    [
        ["program", "p.json", "store.l=N"],
        ["call", "cholesky", "a=a.npy", "store.info=N"],
        ["step", "run", "w=b.npy"],
    ],
)
def test_an_output_that_cannot_be_written_is_refused_first(numctl, client, words):
    saved(WHOLE)
    run = client.define_optimizer("run", "sgd", [client.zeros("w", 2, "f32")])
    refused = numctl(*words, "-o", "absent/x.npy", status=1)
    assert "cannot write absent/x.npy" in refused.stderr
    assert [buffer.name for buffer in client.buffers()] == ["w"] and run.describe()["step"] == 0
