"""Linear systems through numctl: triangles, singular matrices and labels."""

import itertools
from pathlib import Path

import numpy as np
import pytest

A = np.array([[4.0, 2], [2, 3]])
X = [-0.125, 0.75]
LABELLED = ",oak,elm\noak,4,2\nelm,2,3\n"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("b.npy", [1.0, 2])


def saved(name, text):
    Path(name).write_text(text)
    return name


def assert_gives(numctl, wanted, *words):
    numctl(*words, "-o", "result.npy")
    np.testing.assert_allclose(np.load("result.npy").squeeze(), wanted, rtol=1e-13)


def test_an_asymmetric_matrix_needs_its_triangle_named(numctl):
    np.save("a.npy", [[4.0, 100], [2, 3]])
    np.save("t.npy", [[4.0, 2], [100, 3]])
    assert "--upper or --lower" in numctl("solve", "a.npy", "b.npy", status=1).stderr
    assert_gives(numctl, X, "solve", "a.npy", "b.npy", "--lower")
    assert_gives(numctl, X, "solve", "a.npy", "b.npy", "--no-check")
    assert_gives(numctl, X, "solve", "t.npy", "b.npy", "--upper")
    assert "not both" in numctl("cholesky", "a.npy", "--upper", "--lower", status=2).stderr


@pytest.mark.parametrize("upper", ["--upper", "upper=true"])
def test_an_upper_factor_is_not_taken_for_a_lower_one(numctl, upper):
    np.save("u.npy", np.linalg.cholesky(A).T)
    solve = ["call", "cholesky_solve", "factor=u.npy", "b=b.npy"]
    assert "upper=true" in numctl(*solve, status=1).stderr
    assert_gives(numctl, X, *solve, upper)
    assert_gives(numctl, np.linalg.inv(A), "call", "cholesky_inverse", "factor=u.npy", upper)
    assert_gives(numctl, np.log(8), "call", "cholesky_logdet", "factor=u.npy", upper)


@pytest.mark.parametrize(
    "text",
    [
        "%%MatrixMarket matrix coordinate real symmetric\n2 2 3\n1 1 4\n2 1 2\n2 2 3\n",
        ",oak,elm\noak,4,\nelm,2,3\n",
        ",oak,elm\noak,4,2\nelm,,3\n",
    ],
)
@pytest.mark.parametrize("flags", [[], ["--upper"], ["--lower"]])
def test_a_file_that_holds_one_triangle_needs_no_flag(numctl, text, flags):
    assert_gives(numctl, X, "solve", saved("a.txt", text), "b.npy", *flags)


def test_a_factors_blank_triangle_is_zero(numctl):
    saved("l.csv", "2,\n1,4\n")
    assert_gives(numctl, [0.5, 0.375], "call", "triangular_solve", "factor=l.csv", "b=b.npy")


def test_a_singular_system_is_refused(numctl):
    np.save("a.npy", [[2.0, 2], [2, 2]])
    error = numctl("solve", "a.npy", "b.npy", status=1).stderr
    assert "(singular)" in error and "--jitter" in error
    jittered = np.linalg.solve([[3, 2], [2, 3]], [1, 2])
    assert_gives(numctl, jittered, "solve", "a.npy", "b.npy", "--jitter", "1")
    numctl("solve", "a.npy", "b.npy", "--no-check")


@pytest.mark.parametrize("unchecked", ["--no-check", "check=false"])
@pytest.mark.parametrize(
    "call", ["cholesky_solve b=b.npy", "triangular_solve b=b.npy", "cholesky_inverse"]
)
def test_a_zero_pivot_is_refused_unless_unchecked(numctl, call, unchecked):
    np.save("l.npy", [[1.0, 0], [1, 0]])
    words = ["call", *call.split(), "factor=l.npy"]
    assert "(singular)" in numctl(*words, status=1).stderr
    numctl(*words, unchecked, "-o", "x.npy")
    assert not np.isfinite(np.load("x.npy")).all()


def test_logdet_refuses_a_matrix_in_place_of_its_factor(numctl):
    np.save("a.npy", A)
    logdet = ["call", "cholesky_logdet", "factor=a.npy"]
    assert "cholesky first" in numctl(*logdet, status=1).stderr
    assert_gives(numctl, 2 * np.log(12), *logdet, "--no-check")


def test_a_nan_is_named_as_such(numctl):
    error = numctl("cholesky", saved("a.csv", "4,2\n2,NaN\n"), status=1).stderr
    assert "[1, 1] is NaN" in error and "jitter" not in error


@pytest.mark.parametrize(
    ("matrix", "b"),
    [
        (LABELLED, "tree,y\nelm,2\noak,1\n"),
        (LABELLED, "elm,oak\n2.0,1.0\n"),
        ("oak,elm\n4,2\n2,3\n", "elm 2\noak 1\n"),
        ("oak,4,2\nelm,2,3\n", '"x"\n"elm" 2\n"oak" 1\n'),
    ],
)
def test_a_right_hand_side_is_matched_by_label(numctl, matrix, b):
    done = numctl("solve", saved("a.csv", matrix), saved("b.csv", b))
    labels, values = zip(*map(str.split, done.stdout.splitlines()), strict=True)
    assert labels == ("oak", "elm") and not done.stderr
    np.testing.assert_allclose(np.array(values, float), X, rtol=1e-13)
    assert_gives(numctl, X, "call", "spd_solve", "b=b.csv", "a=a.csv")


def test_every_order_of_labels_gives_the_same_file(numctl):
    names = ['"red, ""old"" oak"', '"% ash"', "elm"]
    saved("a.csv", f",{','.join(names)}\n{names[0]},4,0,0\n{names[1]},0,16,0\nelm,0,0,1\n")
    rows = [f"{names[0]},8,4\n", f"{names[1]},48,8\n", "elm,5,7\n"]
    for order in itertools.permutations(rows):
        numctl("solve", "a.csv", saved("b.csv", ",dry,wet\n" + "".join(order)), "-o", "x.csv")
        wanted = f'"",dry,wet\n{names[0]},2,1\n{names[1]},3,0.5\nelm,5,7\n'
        assert Path("x.csv").read_text() == wanted


@pytest.mark.parametrize(
    ("matrix", "b"),
    [
        (LABELLED, ",y\n0,1\n1,2\n"),
        ('"","V1","V2"\n"1",4,2\n"2",2,3\n', ",y\n0,1\n1,2\n"),
        (",0,1\n0,4,2\n1,2,3\n", ",0\n1,2\n0,1\n"),
        (",0,1\n0,4,2\n1,2,3\n", "oak,1\nelm,2\n"),
    ],
)
def test_row_numbers_are_compared_only_with_row_numbers(numctl, matrix, b):
    assert_gives(numctl, X, "solve", saved("a.csv", matrix), saved("b.csv", b))


@pytest.mark.parametrize(
    ("b", "words"),
    [
        ("oak,1\nfir,2\n", 'the matrix has no label "fir"'),
        ("oak,1\nelm,2\nfir,3\n", 'the matrix has no label "fir"'),
        ("elm,2\n", 'no row has the matrix\'s label "oak"'),
        ("oak,1\noak,2\n", '"oak" is used twice'),
        ("code,y\n507,1\n92,2\n", "--labels yes"),
    ],
)
def test_labels_that_do_not_match_are_refused(numctl, b, words):
    assert words in numctl("solve", saved("a.csv", LABELLED), saved("b.csv", b), status=1).stderr


def test_the_advice_on_ids_works_whatever_the_matrix(numctl):
    saved("b.csv", "code,y\n507,1\n92,2\n")
    assert_gives(numctl, X, "solve", saved("a.csv", "4,2\n2,3\n"), "b.csv", "--labels", "yes")
    both = np.linalg.solve(A, [[507, 1], [92, 2]])
    assert_gives(numctl, both, "solve", saved("a.csv", LABELLED), "b.csv", "--labels", "no")
    saved("a.csv", "code,92,507\n92,3,2\n507,2,4\n")
    assert_gives(numctl, X[::-1], "solve", "a.csv", "b.csv", "--labels", "yes")
