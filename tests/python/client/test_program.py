"""Client.program(): the same results as the Client's own methods, in one request."""

import copy
import inspect
import pickle
import re
from concurrent.futures import ThreadPoolExecutor

import numd
import numpy as np
import pytest
import torch
from snapshot_files import wait_until

A = np.array([[4.0, 2], [2, 10]])
L = np.array([[2.0, 0], [1, 3]])
B = np.array([8.0, 22])
X = np.array([1.0, 2])
INDEFINITE = np.array([[1.0, 2], [2, 1]])


def assert_same(found, wanted):
    """The same kind, dtype, shape and bits."""
    assert type(found) is type(wanted)
    if isinstance(wanted, tuple):
        for pair in zip(found, wanted, strict=True):
            assert_same(*pair)
    elif wanted is None or isinstance(wanted, numd.Buffer):
        assert found == wanted
    else:
        assert (found.dtype, found.shape) == (wanted.dtype, wanted.shape)
        assert np.asarray(found).tobytes() == np.asarray(wanted).tobytes()


def assert_agrees(client, compute):
    """compute(ops) gives a tuple of two or more results, whether ops is a Client or a Program."""
    p = client.program()
    assert_same(p.run(*compute(p)), tuple(compute(client)))


def names(client):
    return [buffer.name for buffer in client.buffers()]


def test_a_chain_is_one_request(relay, relayed):
    p = relayed.program()
    factor = p.cholesky(A)
    x, logdet, info = p.run(p.cholesky_solve(factor, B), p.cholesky_logdet(factor), factor.info)
    np.testing.assert_allclose(x, X, rtol=1e-14)
    assert abs(logdet - np.log(36)) < 1e-14 and info == 0
    assert relay.count("POST") == relay.count("POST /v1/programs ") == 1


def test_it_has_every_op_method_of_a_client(client):
    ops = {"call", "cholesky_ex", *client._op_table()} & set(dir(numd.Client))
    assert len(ops) >= 8
    for name in ops:
        ours, theirs = getattr(numd.Program, name), getattr(numd.Client, name)
        assert inspect.signature(ours) == inspect.signature(theirs)


@pytest.mark.parametrize("seed", range(20))
def test_random_programs_give_what_single_calls_give(client, seed):
    def compute(ops):
        random = np.random.default_rng(seed)

        def pick(choices):
            return choices[random.integers(len(choices))]

        def given(array):
            array = array.astype(pick([np.float32, np.float64]))
            forms = [array, np.asfortranarray(array), array.tolist(), torch.from_numpy(array)]
            return pick([*forms, client.put(f"input{random.integers(1 << 30)}", array)])

        root = random.standard_normal((2, 3, 3))
        matrices = [given(root @ root.transpose(0, 2, 1) + 3 * np.eye(3))]
        sides = [given(random.standard_normal((2, 3, 2))) for _ in range(2)]
        factors = [ops.cholesky(matrices[0], upper=False)]
        steps = [
            (factors, lambda: ops.cholesky(pick(matrices), upper=False, jitter=1e-6)),
            (matrices, lambda: ops.cholesky_inverse(pick(factors))),
            (sides, lambda: ops.spd_solve(pick(matrices), pick(sides), upper=False)),
            (sides, lambda: ops.cholesky_solve(pick(factors), pick(sides))),
            (sides, lambda: ops.triangular_solve(pick(factors), pick(sides), transpose=True)),
            (sides, lambda: ops.call("mul", a=pick(sides), b=pick(sides))["y"]),
            ([], lambda: ops.cholesky_logdet(pick(factors))),
        ]
        results = []
        for _ in range(10):
            kind, step = pick(steps)
            results.append(step())
            kind.append(results[-1])
        return [pick(results) for _ in range(4)]

    assert_agrees(client, compute)


def test_the_generic_call_takes_arguments_and_gives_outputs_by_name(client):
    x = np.linspace(-1, 1, 128, dtype=np.float32)

    def compute(ops):
        parts = ops.call("quantize", x=x, format="nf4", block_size=np.int64(32), code=None)
        packed = {key: parts[key] for key in ("q", "absmax")}
        back = ops.call("dequantize", **packed, format="nf4", block_size=32, out_shape=(2, 64))
        return parts["q"], parts["absmax"], back["x"], ops.call("arange", out_shape=3)["x"]

    assert_agrees(client, compute)


def test_an_output_that_the_call_did_not_make_is_named(client):
    p = client.program()
    with pytest.raises(numd.Error, match="jitter"):
        p.run(p.cholesky(A).jitter)


def test_bf16_comes_back_as_from_a_client(client):
    tensor = torch.tensor([1.5, 2], dtype=torch.bfloat16)
    buffer = client.put("x", tensor)
    p = client.program()
    kept, widened = p.run(*(p.call("mul", a=x, b=x)["y"] for x in (tensor, buffer)))
    assert kept.dtype == torch.bfloat16 and kept.tolist() == [2.25, 4]
    assert_same(widened, np.float32([2.25, 4]))


@pytest.mark.parametrize("options", [{}, {"upper": False}, {"check": 0}, {"jitter": 0.5}])
def test_cholesky_ex_reports_failures(client, options):
    def compute(ops):
        batches = [A, np.stack([A, INDEFINITE]), -100 * A]
        return [part for a in batches for part in ops.cholesky_ex(a, **options)]

    assert_agrees(client, compute)


def test_cholesky_ex_forgives_nothing_else(client):
    p = client.program()
    with pytest.raises(numd.BadArgument, match="upper"):
        p.run(p.cholesky_ex([[4.0, 100], [2, 3]]).factor)
    p = client.program()
    with pytest.raises(numd.NotPositiveDefinite) as caught:
        p.run(p.cholesky_ex(INDEFINITE).info, p.cholesky(INDEFINITE))
    assert caught.value.call == 1
    with pytest.raises(ValueError, match=r"call 0 .* give it upper or check"):
        p.submit(p.cholesky(A))


def test_storing(client):
    p = client.program()
    factor = p.cholesky(A)
    assert p.run(store={"L": factor, "info": factor.info}) == ()
    assert_same(client.get("L"), L)
    assert_same(p.run(factor, store={"again": factor}), L)
    assert names(client) == ["L", "again", "info"]

    p = client.program()
    factor = p.cholesky(client.put("a", A), store="a")
    x = p.cholesky_solve(factor, B)
    assert_same(p.run(factor, x), (numd.Buffer("a", "f64", (2, 2)), client.cholesky_solve(L, B)))
    assert_same(client.get("a"), L)


def test_a_call_sees_what_an_earlier_one_stored(client):
    x, p = client.put("x", [[65536.0]]), client.program()
    for _ in range(2):
        p.cholesky(x, store="x")
    assert p.run(p.cholesky(x)).item() == 4
    assert client.get("x").item() == 16


def test_a_ttl_is_for_what_is_stored(client):
    p = client.program()
    p.run(store={"L": p.cholesky(A)}, ttl=0.01)
    wait_until(lambda: names(client) == [])


def test_a_failure_names_its_call_and_stores_nothing(client):
    p = client.program()
    p.cholesky_logdet(p.cholesky(A, store="L"))
    failing = p.cholesky(np.stack([A, INDEFINITE]))
    with pytest.raises(numd.NotPositiveDefinite, match=r"^call 2 \(cholesky\): ") as caught:
        p.run(failing)
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.call, error.index, error.minor) == (2, 1, 2)
    assert names(client) == []


def test_an_unknown_op_or_argument(client):
    p = client.program()
    factor = p.cholesky(A)
    with pytest.raises(numd.NotFound, match=r'^call 1 \(choleski\): .* "cholesky"') as caught:
        p.call("choleski", a=A)
    assert caught.value.call == 1
    with pytest.raises(numd.BadRequest, match=r'^call 1 \(spd_solve\): .*"upper"') as caught:
        p.spd_solve(A, B, uper=True)
    assert caught.value.call == 1
    assert_same(p.run(factor), L)


@pytest.mark.parametrize("through_a_buffer", [False, True])
def test_pandas_labels_must_agree_across_calls(client, through_a_buffer):
    pd = pytest.importorskip("pandas")
    labels = ["oak", "elm"]
    a = pd.DataFrame([[4.0, 2], [2, 10]], labels, labels)
    b = pd.Series([6.0, 12], labels)
    p = client.program()
    factor = p.cholesky(a, store="L")
    if through_a_buffer:
        factor = client.put("L", np.eye(2))
    with pytest.raises(ValueError, match=r"^call 1 .* 'oak' on one axis and 'elm' on another"):
        p.cholesky_solve(factor, b[::-1])
    x = p.cholesky_solve(factor, b)
    with pytest.raises(ValueError, match=r"^call 2 .* labels disagree"):
        p.spd_solve(a.iloc[::-1, ::-1], x)
    unrelated = p.spd_solve(a.iloc[::-1, ::-1], b[::-1])
    np.testing.assert_allclose(p.run(x, unrelated), np.ones((2, 2)), rtol=1e-14)


def test_an_error_outside_a_program_has_no_call(client):
    with pytest.raises(numd.NotFound) as caught:
        client.get("absent")
    assert caught.value.call is None


def test_an_array_is_sent_once(relay, relayed):
    a, heads = np.eye(100), []
    p = relayed.program()
    logdets = [p.cholesky_logdet(a) for _ in range(5)]
    relay.before_request = heads.append
    assert p.run(*logdets) == (0,) * 5
    assert a.nbytes < int(re.search(r"Content-Length: (\d+)", heads[0])[1]) < 1.1 * a.nbytes


@pytest.mark.parametrize("make", [np.array, torch.tensor, np.ndarray.tolist])
def test_a_call_sees_an_array_as_it_was_then(client, make):
    def compute(ops):
        a, shape, results = make(A), [1], []
        for _ in range(3):
            results += [ops.cholesky(a), ops.call("arange", out_shape=shape)["x"]]
            a[0][0] += 1
            shape[0] += 1
        return results

    assert_agrees(client, compute)


def test_a_program_runs_again_on_what_its_buffers_hold_then(client):
    p = client.program()
    root = p.cholesky(client.put("x", [[256.0]]), store="x")
    p.run()
    assert p.run(p.cholesky(root)).item() == 2
    assert client.get("x").item() == 4


def test_only_a_program_that_stores_nothing_is_resent(client, relay, relayed):
    p = relayed.program()
    root = p.cholesky(client.put("x", [[16.0]]))
    relay.cut_reply("POST")
    assert p.run(root).item() == 4
    relay.cut_reply("POST")
    with pytest.raises(numd.ConnectionFailed, match="whole or not at all"):
        p.run(store={"x": root})
    assert client.get("x").item() == 4


@pytest.mark.large
def test_a_large_input_is_striped_and_leaves_no_temporary(relay, relayed):
    sides = np.tile(B[:, None], 1100_000)
    p = relayed.program()
    x = p.run(p.spd_solve(A, sides))
    assert relay.count("PATCH") > 1 and names(relayed) == []
    assert_same(x, relayed.spd_solve(A, sides))


# Mistakes


@pytest.mark.parametrize(
    "use",
    [
        np.asarray,
        float,
        bool,
        list,
        lambda value: value[0],
        lambda value: value.info == 0,
        lambda value: A @ value,
        lambda value: value._call.program.cholesky([value, value]),
    ],
)
def test_a_value_is_not_an_array(client, use):
    with pytest.raises(TypeError, match=r"call 0 \(cholesky\)> is not an array"):
        use(client.program().cholesky(A))


def test_a_value_is_for_its_own_program_alone(client):
    p, other = client.program(), client.program()
    factor = p.cholesky(A)
    assert len({factor, factor.factor, copy.copy(factor), other.cholesky(A)}) == 2
    for use in (other.cholesky_logdet, other.run, lambda value: other.run(store={"L": value})):
        with pytest.raises(ValueError, match="belongs to another program"):
            use(factor)
    for use in (client.cholesky_logdet, lambda value: client.put("L", value)):
        with pytest.raises(TypeError, match="is not an array"):
            use(factor)
    with pytest.raises(AttributeError, match="outputs, which are factor, info, jitter"):
        _ = factor.shape


@pytest.mark.parametrize(
    ("mistake", "kind", "words"),
    [
        (lambda p, v: p.run(), ValueError, "a value to return or to store"),
        (lambda p, v: p.run([v]), TypeError, "one by one, and not a list"),
        (lambda p, v: p.run(store={"L": A}), TypeError, "not a ndarray"),
        (lambda p, v: p.run(store={v: "L"}), TypeError, "maps buffer names to values"),
        (lambda p, v: p.run(v, store="L"), TypeError, "maps buffer names to values"),
        (lambda p, v: p.run(store={"L": v, "M": v}), ValueError, "both 'L' and 'M'"),
        (lambda p, v: p.cholesky(A, jitter=v), TypeError, r"^call 1 \(cholesky\): jitter is an"),
        (lambda p, v: p.spd_solve(A, B, ttl=1), TypeError, r"give it to run\(\)"),
        (lambda p, v: p.call("cholesky", a=A, op="mul"), TypeError, "takes no 'op'"),
        (lambda p, v: p.call("cholesky", a=A, store={"l": "L"}), ValueError, "factor, info"),
        (lambda p, v: p.spd_solve(A, B, store={"x": "s", "info": "s"}), ValueError, "one name"),
        (lambda p, v: p.spd_solve(A, np.ma.array(B)), TypeError, "^call 1 .* no masks"),
        (lambda p, v: p.cholesky_solve({"factor": v}, B), TypeError, "pick one by its name"),
        (lambda p, v: p.cholesky("call0"), TypeError, r"^call 1 .*client.buffer\('call0'\)"),
    ],
)
def test_a_mistake_is_explained_and_leaves_the_program_as_it_was(client, mistake, kind, words):
    p = client.program()
    factor = p.cholesky(A)
    with pytest.raises(kind, match=words):
        mistake(p, factor)
    assert_same(p.run(factor), L)


def test_no_gradient_is_lost_unnoticed(client):
    a, p = torch.tensor(A, requires_grad=True), client.program()
    with pytest.raises(RuntimeError, match=r"^call 0 \(cholesky\): a requires a gradient"):
        p.cholesky(a)
    with torch.no_grad():
        factor = p.cholesky(a)
    assert_same(p.run(factor), torch.tensor(L))


# Jobs


def endless_product(client):
    """A program and its value, which take many minutes on a CPU and many seconds on a card."""
    count = 1 << (22 if client.info()["backend"] == "cpu" else 25)
    indices, values = client.zeros("indices", count, "i32"), client.zeros("values", count, "f32")
    b = client.zeros("b", (1, 1 << 20), "f32")
    p = client.program()
    return p, p.call("spmm", rows=indices, columns=indices, values=values, b=b, out_rows=1)["y"]


def test_a_job_gives_what_run_gives(client):
    p = client.program()
    values = p.cholesky(torch.tensor(A)), p.cholesky_logdet(L), p.cholesky(A, store="L")
    job = p.submit(*values)
    wait_until(job.done)
    assert_same(job.result(), p.run(*values))
    assert job.result(timeout=0) is job.result()
    assert job.cancel() is False


def test_a_failed_job_raises_its_error_every_time(client):
    p = client.program()
    job = p.submit(store={"L": p.cholesky(INDEFINITE)})
    for _ in range(2):
        with pytest.raises(numd.NotPositiveDefinite, match=r"^call 0") as caught:
            job.result()
        assert caught.value.call == 0
    assert job.done() and job.cancel() is True


def test_a_fetched_or_deleted_job_gives_up_its_place(start_daemon):
    client = start_daemon("--backend", "cpu", "--max-jobs", "1").client()
    p = client.program()
    factor = p.cholesky(A)
    job = p.submit(factor)
    with pytest.raises(numd.Busy):
        p.submit(factor)
    assert_same(job.result(), L)
    p.submit(store={"L": factor}).delete()
    assert_same(client.get("L"), L)
    assert_same(p.submit(factor).result(), L)


def test_a_broken_fetch_costs_a_job_nothing(relay, relayed):
    p = relayed.program()
    job = p.submit(p.cholesky(np.eye(40)))
    relayed.buffers()  # it waits for the job
    relay.cut_reply("GET /v1/jobs", after=4000)
    with pytest.raises(numd.ConnectionFailed):
        job.result()
    assert_same(job.result(), np.eye(40))


def test_cancelling_a_job_that_runs_and_one_that_waits(client):
    p, y = endless_product(client)
    running = p.submit(store={"y": y})
    p = client.program()
    waiting = p.submit(store={"L": p.cholesky(A)})
    with pytest.raises(TimeoutError, match="still pending"):
        running.result(timeout=0.05)
    assert not waiting.done()
    assert waiting.cancel() is True and running.cancel() is True and running.cancel() is True
    with pytest.raises(numd.NotFound, match="was cancelled"):
        running.result()
    assert names(client) == ["b", "indices", "values"]


def test_cancelling_too_late_says_so(client):
    p = client.program()
    job = p.submit(store={"L": p.cholesky(A)})
    assert_same(client.get("L"), L)
    assert job.cancel() is False


def test_a_cancel_ends_another_threads_wait(client, relay):
    with numd.Client(relay.url, client=client.name, timeout=1) as impatient:
        p, y = endless_product(impatient)
        job = p.submit(y)
        with ThreadPoolExecutor(1) as threads:
            waiter = threads.submit(job.result)
            try:
                wait_until(lambda: relay.count("GET /v1/jobs") > 1)  # each within the timeout
            finally:
                assert job.cancel() is True
            with pytest.raises(numd.NotFound, match="was cancelled"):
                waiter.result()


def test_a_cancel_ends_the_wait_for_a_queued_job(relayed, relay):
    p, y = endless_product(relayed)
    running, queued = p.submit(y), p.submit(y)
    with ThreadPoolExecutor(1) as threads:
        waiter = threads.submit(queued.result)
        try:
            wait_until(lambda: relay.count("GET /v1/jobs"))
            assert queued.cancel() is True
            with pytest.raises(numd.NotFound, match="was cancelled"):
                waiter.result(timeout=20)
        finally:
            running.cancel()


def test_cancelling_a_job_that_has_ended_keeps_its_outcome(client):
    endless, y = endless_product(client)
    p, failing = client.program(), client.program()
    storing = p.submit(p.cholesky(A), p.cholesky(A, store="L"))
    p = client.program()
    plain, failed = p.submit(p.cholesky(A)), failing.submit(failing.cholesky(INDEFINITE))
    stored = client.buffer("L")  # it waits for the jobs
    running = endless.submit(y)
    assert [job.cancel() for job in (storing, plain, failed, running)] == [False, True, True, True]
    assert_same(storing.result(), (L, stored))
    assert_same(plain.result(), L)
    with pytest.raises(numd.NotPositiveDefinite):
        failed.result()


def test_a_dropped_job_gives_up_its_place_and_still_stores(start_daemon):
    daemon = start_daemon("--backend", "cpu", "--max-jobs", "2")
    client = daemon.client()
    p = client.program()
    factor = p.cholesky(A)
    kept = p.submit(factor)
    for name in "abc":
        p.submit(store={name: factor})
        assert_same(client.get(name), L)
    client.close()
    p = daemon.client(client.name).program()
    assert_same(p.submit(p.cholesky(A)).result(), L)
    assert_same(kept.result(), L)


@pytest.mark.parametrize("dtype", [np.float16, np.dtype("f2"), torch.float16, "float16", "f16"])
def test_an_argument_can_be_any_kind_of_dtype(client, dtype):
    arguments, p = dict(out_shape=[2], out_dtype=dtype), client.program()
    assert_same(client.call("fill", **arguments)["x"], np.zeros(2, np.float16))
    assert_same(p.run(p.call("fill", **arguments)["x"]), np.zeros(2, np.float16))
    with pytest.raises(numd.BadRequest, match="out_dtype"):
        client.call("fill", out_shape=[2], out_dtyp=dtype)


def test_a_name_in_place_of_a_tensor_is_explained(client):
    for mistake in (
        lambda: client.cholesky_solve("L", B),
        lambda: client.spd_solve(torch.tensor(A, requires_grad=True), "L"),
        lambda: client.put("copy", "@L"),
    ):
        with pytest.raises(TypeError, match=r"client\.buffer\('L'\)"):
            mistake()
