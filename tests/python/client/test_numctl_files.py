"""Files that numctl must unpack or widen, as NumPy and gzip write them."""

import gzip
import random
import subprocess
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

A = np.array([[4.0, 2], [2, 3]])
SAVERS = [np.savez, np.savez_compressed]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def assert_holds(client, name, wanted):
    np.testing.assert_array_equal(client.get(name), wanted, strict=True)


@pytest.mark.parametrize("extension", ["npy", "safetensors", "json", "mtx", "csv", "tsv", "txt"])
def test_every_format_is_read_gzipped(numctl, client, extension):
    matrix = np.random.default_rng(1).normal(size=(200, 210))
    client.put("m", matrix)
    numctl("get", "m", "-o", f"m.{extension}")
    whole = Path(f"m.{extension}").read_bytes()
    # bgzip and cat make a file of several members.
    packed = gzip.compress(whole[:999], 1) + gzip.compress(whole[999:], 1)
    Path(f"m.{extension}.gz").write_bytes(packed)
    numctl("put", "named", f"m.{extension}.gz")
    assert_holds(client, "named", matrix)
    subprocess.run([*numctl.command, "put", "piped", "-"], input=packed, check=True)
    assert_holds(client, "piped", matrix)


@pytest.mark.parametrize("save", SAVERS)
def test_an_npz_file_holds_named_tensors(numctl, client, save):
    wide = np.asfortranarray(np.arange(90_000, dtype=">f4").reshape(200, 450))
    save("m.npz", **{"a": A, "b": [1, 2], "net/wide": wide, "größe": np.int8(7)})
    numctl("put", "all", "m.npz")
    assert_holds(client, "all/a", A)
    assert_holds(client, "all/net/wide", wide.astype("f4"))
    numctl("put", "one", "m.npz:größe")
    assert_holds(client, "one", np.int8(7))

    Path("m.npz.gz").write_bytes(gzip.compress(Path("m.npz").read_bytes()))
    numctl("call", "spd_solve", "a=m.npz", "b=m.npz.gz:b", "-o", "x.npy")
    np.testing.assert_allclose(np.load("x.npy"), [-0.125, 0.75])
    assert "pick one as FILE:NAME from a, b" in numctl("cholesky", "m.npz:c", status=1).stderr

    save("lone.npz", A)
    numctl("put", "lone", "lone.npz")
    assert_holds(client, "lone", A)


def test_an_array_of_names_stops_only_those_who_read_it(numctl, client):
    np.savez("m.npz", trees=["oak", "elm"], cov=A)
    numctl("put", "cov", "m.npz:cov")
    assert_holds(client, "cov", A)
    error = numctl("cholesky", "m.npz", status=1).stderr
    assert '"trees"' in error and "FILE:NAME" in error


def test_other_archives_are_named_for_what_they_are(numctl):
    np.savez("sparse.npz", indices=[0], indptr=[0, 1], format=b"csr", shape=[1, 1], data=[1.0])
    with zipfile.ZipFile("m.xlsx", "w") as sheet:
        sheet.writestr("xl/workbook.xml", "<workbook/>")
    with tarfile.open("m.tar.gz", "w:gz") as bundle:
        bundle.add("m.xlsx")
    for name, words in {"sparse.npz": "mmwrite", "m.xlsx": ".csv", "m.tar.gz": "tar -xf"}.items():
        assert words in numctl("put", "m", name, status=1).stderr


@pytest.mark.parametrize("kind", ["csv.gz", "npy.gz", "stored.npz", "compressed.npz"])
def test_a_damaged_archive_never_gives_other_numbers(numctl, client, kind):
    path = Path(f"m.{kind}")
    if kind.endswith("npz"):
        SAVERS[kind == "compressed.npz"](path, first=A + 1, a=A)
    else:
        # Without compression nothing but the checksum shows a changed digit.
        with gzip.open(path, "wb", 0) as file:
            (np.save if kind == "npy.gz" else np.savetxt)(file, A)
    whole, chance = path.read_bytes(), random.Random(1)
    operand = f"{path}:a" if kind.endswith("npz") else path

    for length in [*chance.sample(range(len(whole)), 20), len(whole) - 8, len(whole) - 3]:
        path.write_bytes(whole[:length])
        numctl("put", "m", path, status=1)
    for at in chance.sample(range(len(whole)), 80):
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :])
        command = [*numctl.command, "put", "m", operand]
        status = subprocess.run(command, capture_output=True, check=False).returncode
        if status != 1:
            assert status == 0
            assert_holds(client, "m", A)


WRITERS = {
    "m.npy": lambda values: np.save("m.npy", values),
    "big.npy": lambda values: np.save("big.npy", values.astype(values.dtype.newbyteorder(">"))),
    "m.npz": lambda values: np.savez_compressed("m.npz", values),
    "m.safetensors": lambda values: save_file({"m": values}, "m.safetensors"),
}


@pytest.mark.parametrize("name", WRITERS)
def test_unsigned_integers_widen(numctl, client, name):
    for narrow, wide, most in ("u2", "i4", 2**16), ("u4", "i8", 2**32), ("u8", "i8", 2**63):
        values = [[0, 1, 258], [most // 2, most - 2, most - 1]]
        WRITERS[name](np.array(values, narrow))
        numctl("put", "m", name)
        assert_holds(client, "m", np.array(values, wide))
    WRITERS[name](np.array([1, 2**63], "u8"))
    assert "9223372036854775808" in numctl("put", "m", name, status=1).stderr


def test_matrix_markets_unsigned_integers_are_exact_or_refused(numctl, client):
    banner = "%%MatrixMarket matrix array unsigned-integer general\n1 1\n"
    Path("m.mtx").write_text(f"{banner}{2**53 - 1}\n")
    numctl("put", "m", "m.mtx", "--dtype", "i64")
    assert_holds(client, "m", np.array([[2**53 - 1]]))
    Path("m.mtx").write_text(f"{banner}{2**53 + 1}\n")
    assert "rounded" in numctl("put", "m", "m.mtx", "--dtype", "i64", status=1).stderr
