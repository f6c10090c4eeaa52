"""Defining and stepping the optimizers that keep a window: every argument, and every refusal."""

import json
import subprocess

import numd
import numpy as np
import pytest
from daemons import BUILD
from numpy.testing import assert_array_equal
from plain_json import ask
from window_rules import RULES, SMALL, bits_of, change_error, define, normal

each_algorithm = pytest.mark.parametrize("algorithm", SMALL)
START, GRADS = normal(0, 201, scale=0.01), normal(1, 5, 201)
SPARSE = {"m": 1024, "density": 0.01, "topk_block": 25344, "state_dtype": "f32"}
DEFAULTS = {
    "microadam": {"m": 10, "density": 0.01, "topk_block": 29056, "quant_block": 100000},
    "mfac": {"m": 1024},
    "sparse_mfac": SPARSE,
}
STORAGE = {"state": "fp32", "master": False, "paged": False, "min_8bit_size": 4096}
STORAGE |= {"workers": 1, "timeout": 300}


def small(client, algorithm, **changes):
    return define(client, algorithm, START, **SMALL[algorithm] | changes)


def assert_follows(client, algorithm, grads, **changes):
    reference = RULES[algorithm](START, **SMALL[algorithm])
    for grad in grads:
        reference.step(grad, **changes)
    assert change_error(client.get("w"), reference.weights, START) <= 1e-4


@each_algorithm
def test_settings_are_listed_and_shown_with_their_defaults(client, algorithm):
    expected = STORAGE | DEFAULTS[algorithm]
    algorithms = json.loads(ask(client, "GET", "/v1/optimizers"))["algorithms"]
    listed = {row["name"]: row for row in algorithms}
    assert {row["name"]: row["default"] for row in listed[algorithm]["settings"]} == expected
    shown = define(client, algorithm, START, lr=0.1).describe()
    assert {key: shown[key] for key in expected} == expected


@each_algorithm
def test_a_step_takes_hyperparameters_of_its_own(client, algorithm):
    own = {"betas": [0.5, 0.6], "eps": 0.1, "alpha": 0.2} if "micro" in algorithm else {"damp": 9}
    changes = {"lr": 0.3, "weight_decay": 0.2, **own}
    optimizer = small(client, algorithm)
    for grad in GRADS[:3]:
        optimizer.step({"w": grad}, **changes)
    for grad in GRADS[3:]:
        optimizer.step({"w": grad}, lr=7, groups=[changes])
    assert_follows(client, algorithm, GRADS, **changes)


@each_algorithm
@pytest.mark.parametrize("check", [False, True])
@pytest.mark.parametrize("clip_norm", [0, 2, 1000])
def test_gradients_are_scaled_and_then_clipped(client, algorithm, check, clip_norm):
    optimizer, clipped = small(client, algorithm), []
    for grad in GRADS:
        norm = np.linalg.norm(grad.astype(float))
        result = optimizer.step({"w": grad * 64}, grad_scale=64, clip_norm=clip_norm, check=check)
        assert result.grad_norm == (pytest.approx(norm, 1e-12) if check or clip_norm else None)
        clipped.append(grad * np.float32(min(1, clip_norm / (norm + 1e-6)) if clip_norm else 1))
    assert_follows(client, algorithm, clipped)


@each_algorithm
def test_gradients_can_come_in_every_way_and_are_never_written(client, algorithm):
    optimizer, returned = small(client, algorithm), np.empty_like(START)
    client.put("w", START, mappable=True)
    optimizer.step({"w": client.put("named", GRADS[0])})
    client.put("w.grad", GRADS[1], mappable=True)
    optimizer.step()
    optimizer.step({"w": GRADS[2].astype(np.float64)})
    body = json.dumps({"grads": {"w": GRADS[3].tolist()}})
    assert b"job" in ask(client, "POST", "/v1/optimizers/run/step", body, Prefer="respond-async")
    optimizer.step({"w": GRADS[4]}, step=5, into={"w": returned})

    assert_follows(client, algorithm, GRADS)
    assert_array_equal(returned, client.get("w"))
    assert_array_equal(client.get("named"), GRADS[0])
    assert_array_equal(client.get("w.grad"), GRADS[1])


@each_algorithm
def test_a_repeated_step_is_taken_once(client, algorithm):
    optimizer = small(client, algorithm)
    first = optimizer.step({"w": GRADS[0]})
    again = optimizer.step({"w": GRADS[0]}, step=1)
    assert (again.applied, again.grad_norm) == (False, first.grad_norm)
    with pytest.raises(numd.StepMismatch):
        optimizer.step({"w": GRADS[1]}, step=3)
    assert_follows(client, algorithm, GRADS[:1])


@each_algorithm
@pytest.mark.parametrize("bad", [np.nan, np.inf, 1e30])
def test_a_gradient_that_is_not_finite_is_reported_and_changes_nothing(client, algorithm, bad):
    client.put_many({"w": START, "b": START})
    optimizer = client.define_optimizer("run", algorithm, ["w", "b"], **SMALL[algorithm])
    optimizer.step({"w": GRADS[0], "b": GRADS[1]})
    before, spoiled = bits_of(optimizer), GRADS[3].copy()
    spoiled[-1] = bad
    with pytest.raises(numd.NonFiniteGradient, match='"b"'):
        optimizer.step({"w": GRADS[2], "b": spoiled}, grad_scale=1e-10)
    assert bits_of(optimizer) == before


@each_algorithm
def test_redefining_keeps_the_window_and_can_page_it(client, algorithm):
    small(client, algorithm)
    for i, grad in enumerate(GRADS):
        options = SMALL[algorithm] | {"paged": i % 2 == 1}
        client.define_optimizer("run", algorithm, ["w"], **options).step({"w": grad})
    assert_follows(client, algorithm, GRADS)


@each_algorithm
def test_parameters_without_elements_step(client, algorithm):
    empty = np.zeros((3, 0), np.float32)
    optimizer = define(client, algorithm, empty, **SMALL[algorithm] | {"m": 2**28})
    assert optimizer.step({"w": empty}).grad_norm == 0
    assert client.import_optimizer("run", optimizer.export_state()).step({"w": empty}).step == 2


@each_algorithm
@pytest.mark.large
def test_a_parameter_can_have_more_than_2_to_the_31_elements(daemon, client, algorithm):
    if daemon.backend != "cuda" or client.info()["memory_limit"] < 48 << 30:
        pytest.skip("needs 48 GiB of GPU memory")
    count, raw = 2**31 + 65, "application/octet-stream"
    client.zeros("w", count, "f16")
    client.zeros("w.grad", count, "f16")
    last = f"/v1/buffers/w.grad?offset={2 * count - 2}"
    ask(client, "PATCH", last, np.float16(-1).tobytes(), **{"Content-Type": raw})
    optimizer = client.define_optimizer("run", algorithm, ["w"], m=1, lr=0.25)
    assert optimizer.step().grad_norm == 1

    for first, expected in [(0, [0] * 100), (count - 100, [0] * 99 + [0.25])]:
        span = f"bytes={2 * first}-{2 * first + 199}"
        weights = ask(client, "GET", "/v1/buffers/w", Accept=raw, Range=span)
        assert np.frombuffer(weights, np.float16).tolist() == expected


@each_algorithm
def test_numctl_defines_and_steps_them(client, algorithm, tmp_path):
    def numctl(*words):
        command = [BUILD / "numctl", "--url", client.url, "--client", client.name, *words]
        subprocess.run(command, check=True, capture_output=True)

    client.put("w", START)
    options = [f"{key}={value}" for key, value in SMALL[algorithm].items()]
    numctl("optimizer", "define", "run", algorithm, "w", *options)
    np.save(tmp_path / "grad.npy", GRADS[0])
    numctl("step", "run", tmp_path / "grad.npy", "lr=0.5")
    assert_follows(client, algorithm, GRADS[:1], lr=0.5)


OTHERS = {"m": 4, "density": 0.2, "topk_block": 65, "quant_block": 7, "state_dtype": "bf16"}
SETTINGS = [(algorithm, key) for algorithm, keys in DEFAULTS.items() for key in keys]


@pytest.mark.parametrize(("algorithm", "key"), SETTINGS)
def test_a_setting_belongs_to_the_whole_optimizer_for_good(client, algorithm, key):
    optimizer, other = small(client, algorithm), {key: OTHERS[key]}
    with pytest.raises(numd.Conflict, match=f"its {key} is"):
        small(client, algorithm, **other)
    with pytest.raises(numd.BadRequest, match=f"group 0: {key} is set for the whole optimizer"):
        client.define_optimizer("run", algorithm, groups=[{"params": ["w"], **other}], lr=1)
    for arguments in (other, {"groups": [other]}):
        with pytest.raises(numd.BadRequest, match=f"{key} is set for the whole optimizer"):
            optimizer.step({"w": GRADS[0]}, **arguments)


@pytest.mark.parametrize(
    ("algorithm", "options", "words"),
    [
        ("microadam", {"lr": None}, "no default for lr"),
        ("microadam", {"alpha": 1}, "alpha must be below 1"),
        ("microadam", {"betas": [0.9, 1]}, "betas must be below 1"),
        ("microadam", {"quant_block": 0}, "quant_block: 0 is below"),
        ("microadam", {"state": "blockwise8"}, "no 8-bit state: its error has four bits"),
        ("microadam", {"damp": 1}, 'for microadam: unknown key "damp"'),
        ("microadam", {"state_dtype": "f32"}, 'for microadam: unknown key "state_dtype"'),
        ("mfac", {"m": 0}, "m: 0 is below"),
        ("mfac", {"m": 2.5}, "m: "),
        ("mfac", {"m": 2**40}, "m: .* is above"),
        ("mfac", {"damp": 0}, "damp: 0 is below"),
        ("mfac", {"state": "static8"}, "no 8-bit state: it keeps gradients"),
        ("mfac", {"density": 0.1}, 'for mfac: unknown key "density"'),
        ("mfac", {"percentile_clipping": 5}, "for mfac: unknown key"),
        ("sparse_mfac", {"density": 0}, "density: 0 is below"),
        ("sparse_mfac", {"density": 1.5}, "density: 1.5 is above"),
        ("sparse_mfac", {"topk_block": 65537}, "topk_block: 65537 is above"),
        ("sparse_mfac", {"state_dtype": "f16"}, "state_dtype: unknown value"),
        ("adam", {"m": 10}, 'for adam: unknown key "m"'),
    ],
)
def test_bad_definitions_are_refused(client, algorithm, options, words):
    with pytest.raises(numd.Error, match=words) as refusal:
        define(client, algorithm, START, **{"lr": 0.1} | options)
    assert refusal.value.status == 400
    assert client.optimizers() == []


def test_a_huge_window_is_refused_by_the_quota_and_leaves_nothing_behind(start_daemon):
    with start_daemon("--memory", "64MiB").client() as client:
        client.put("w", START)
        before = client.info()["memory_used"]
        for algorithm in SMALL:
            with pytest.raises(numd.Error) as refusal:
                client.define_optimizer("run", algorithm, ["w"], lr=1, m=2**28)
            assert refusal.value.details["needed"] >= 2**28
        assert client.optimizers() == []
        assert client.info()["memory_used"] == before
