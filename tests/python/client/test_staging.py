"""Large tensors go through staging areas on the daemon's host, and the caller cannot tell."""

import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numd
import numpy as np
import pytest
import torch
from daemons import BACKEND
from numd import _copies, _staging
from plain_json import ask
from tenants import eventually

MIB = 1 << 20
NEEDS_GPU = pytest.mark.skipif(BACKEND != "cuda", reason="needs a GPU")
# Each makes what a caller would hold of a NumPy array.
KINDS = {
    "numpy": lambda array: array,
    "torch": lambda array: torch.from_numpy(array.copy()),
    "cuda": lambda array: torch.from_numpy(array).cuda(),
}


@pytest.fixture(params=["numpy", "torch", pytest.param("cuda", marks=NEEDS_GPU)])
def held(request):
    return KINDS[request.param]


@pytest.fixture
def staged(client, relay):
    """The same client as `client`, through a relay that counts what its connections carry."""
    with numd.Client(relay.url, client=client.name) as through:
        yield through


@pytest.fixture
def sender(client):
    with numd.Client(client.url, client=client.name, staging=False) as sending:
        yield sending


def spd(batch, n, dtype=np.float32, seed=0):
    root = np.random.default_rng(seed).standard_normal((batch, n, n))
    return (root @ root.swapaxes(1, 2) / n + np.eye(n)).astype(dtype)


def noise(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def same(result, expected):
    return np.array_equal(result.cpu().numpy() if torch.is_tensor(result) else result, expected)


def wire_bytes(client):
    """What the bodies of the client's requests and replies have come to."""
    lines = ask(client, "GET", "/metrics").decode().splitlines()
    own = [line for line in lines if "_bytes_total" in line and f'"{client.name}"' in line]
    return sum(float(line.split()[-1]) for line in own)


def areas(daemon):
    """How many areas in the host's memory the daemon has."""
    with open(f"/proc/{daemon.pid}/maps") as maps:
        return len({line.split()[4] for line in maps if "memfd:numd" in line})


# ---- Results ----


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_call_is_staged_and_gives_what_sending_gives(client, sender, held, dtype):
    a, b = spd(70, 61, dtype), noise(70, 61, 53).astype(dtype)
    factor, info, _ = client.cholesky_ex(held(a))
    x = client.spd_solve(held(a), held(b))
    mixed = client.cholesky_solve(factor, b)
    assert wire_bytes(client) < 100_000
    assert type(factor) is type(x) is type(mixed) is type(held(a))
    assert same(factor, sender.cholesky(a)) and same(info, np.zeros(70))
    assert same(x, sender.spd_solve(a, b))
    reference = np.linalg.solve(a.astype(np.float64), b.astype(np.float64))
    assert np.allclose(mixed.tolist(), reference, atol=1e-4)


def test_a_refusal_is_worded_as_when_sending(client, sender, held):
    a = spd(70, 61)
    a[41, 7, 7] = -1
    with pytest.raises(numd.NotPositiveDefinite) as sent:
        sender.cholesky(a)
    with pytest.raises(numd.NotPositiveDefinite) as refused:
        client.cholesky(held(a))
    assert str(refused.value) == str(sent.value)
    assert same(client.cholesky(held(a), jitter=10.0), sender.cholesky(a, jitter=10.0))


def test_later_calls_change_neither_results_nor_buffers(client, held):
    first, second = noise(300_001), noise(300_001, seed=1)
    client.put("x", held(first))
    client.call("mul", a=held(first), b=held(first), store="square")
    (square,) = client.call("mul", a=held(first), b=held(first)).values()
    client.call("mul", a=held(second), b=held(second))
    client.close()
    assert same(square, first * first) and same(client.get("square"), first * first)
    assert same(client.get("x"), first)


def test_buffers_are_staged_both_ways(client, held):
    tensors = {"odd": noise(70_001), "empty": noise(0), "wide": np.arange(50_003), "x": noise(9, 9)}
    client.put_many({key: held(value) for key, value in tensors.items()}, prefix="p/")
    strided = noise(700, 500)
    buffer = client.put("t", held(strided).T)
    out = {key: held(np.zeros_like(value)) for key, value in tensors.items()}
    client.get_many("p/", out=out)
    assert all(same(out[key], value) for key, value in tensors.items())
    assert same(client.get("t", out=held(np.zeros_like(strided)).T), strided.T)
    assert same(client.get(buffer), strided.T)
    assert wire_bytes(client) < 100_000
    assert same(client.get("t"), strided.T)
    assert wire_bytes(client) < MIB // 2


def test_tensors_too_large_for_one_area_go_in_staged_stripes(client, sender, monkeypatch):
    monkeypatch.setattr(_staging, "WHOLE_BYTES", MIB)
    x, a = (
        noise(4_500_001),
        spd(1, 40).repeat(3000, 0) * np.arange(1, 3001, dtype="f")[:, None, None],
    )
    (square,) = client.call("mul", a=x, b=x).values()
    factor = client.cholesky(a)
    assert wire_bytes(client) < MIB
    assert same(square, x * x) and same(factor, sender.cholesky(a))


def test_programs_and_jobs_are_staged(client, sender, held):
    a, b = spd(70, 61), noise(70, 61, 20)
    given = held(a.copy())
    program = client.program()
    factor = program.cholesky(given)
    x, logdet = program.cholesky_solve(factor, held(b)), program.cholesky_logdet(factor)
    given *= 2  # The program has its own copy.
    doubled = program.cholesky(given)
    for _ in range(2):
        before = wire_bytes(client)
        outcomes = (
            program.run(x, factor, logdet, doubled),
            program.submit(x, factor, logdet, doubled).result(),
        )
    assert wire_bytes(client) - before < 100_000
    lower = sender.cholesky(a)
    expected = (
        sender.cholesky_solve(lower, b),
        lower,
        sender.cholesky_logdet(lower),
        sender.cholesky(2 * a),
    )
    assert all(all(map(same, outcome, expected)) for outcome in outcomes)


def test_a_step_is_staged(client, held):
    weights = {name: noise(size) for name, size in {"w": 100_003, "b": 17}.items()}
    grads = {name: noise(w.size, seed=1) for name, w in weights.items()}
    optimizer = client.define_optimizer("o", "sgd", client.put_many(weights).values(), lr=0.5)
    into = {name: held(np.zeros_like(w)) for name, w in weights.items()}
    optimizer.step({name: held(grad) for name, grad in grads.items()}, into=into)
    assert all(same(into[name], w - grads[name] / 2) for name, w in weights.items())
    assert wire_bytes(client) < 100_000


def test_a_reply_that_outgrew_its_area_fits_the_next_time(client, held):
    codes = client.call("quantize", x=noise(3_000_000), format="nf4")
    codes = {key: held(value) for key, value in codes.items()}
    client.close()
    first = client.call("dequantize", **codes, format="nf4", out_shape=[3_000_000])["x"]
    before = wire_bytes(client)
    second = client.call("dequantize", **codes, format="nf4", out_shape=[3_000_000])["x"]
    assert wire_bytes(client) - before < 100_000
    assert (first == second).all() and abs(float(second.std()) - 1) < 0.05


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=NEEDS_GPU)])
def test_autograd_and_inference_mode_share_areas(client, device):
    a = torch.from_numpy(spd(40, 50, np.float64)).to(device)
    with torch.inference_mode():
        client.cholesky(a)
    ours, theirs = a.clone().requires_grad_(), a.clone().requires_grad_()
    client.cholesky(ours).square().cumsum(-1).sum().backward()
    torch.linalg.cholesky(theirs).square().cumsum(-1).sum().backward()
    assert torch.allclose(ours.grad, theirs.grad)
    assert wire_bytes(client) < 100_000


@NEEDS_GPU
def test_copies_keep_the_order_of_the_current_stream(client, sender):
    a = spd(70, 61)
    client.cholesky(torch.from_numpy(2 * a).cuda())
    source, late = torch.from_numpy(a).cuda(), torch.zeros(a.shape, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        late.copy_(source)
        factor = client.cholesky(late)
    client.cholesky(2 * source)
    assert same(factor, sender.cholesky(a))


@NEEDS_GPU
def test_an_area_that_goes_does_not_spoil_a_graph_capture(client):
    x = torch.ones(MIB, device="cuda")
    client.call("mul", a=x, b=x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = x + 1
        client.close()
        eventually(lambda: not any(t.name == "numd-lease" for t in threading.enumerate()))
    graph.replay()
    assert (y == 2).all()
    eventually(lambda: client.info()["memory_used"] == 0)


def test_copies_on_threads_fill_exactly_their_destinations():
    random = np.random.default_rng(5)
    for _ in range(10):
        sources = [random.integers(1, 256, n, np.uint8) for n in random.integers(0, 5 * MIB, 3)]
        padded = [np.zeros(source.size + 2, np.uint8) for source in sources]
        _copies.copy((each[1:-1], source) for each, source in zip(padded, sources, strict=True))
        assert all(map(same, padded, (np.pad(source, 1) for source in sources)))


# ---- Areas come and go ----


def test_areas_are_reused_by_threads_and_go_with_the_client(start_daemon, held):
    daemon = start_daemon()

    def square(seed):
        x = noise(200_000, seed=seed)
        return same(*client.call("mul", a=held(x), b=held(x)).values(), x * x)

    with daemon.client() as client, ThreadPoolExecutor(4) as threads:
        assert all(threads.map(square, range(40)))
        assert 1 <= areas(daemon) <= 8
    eventually(lambda: areas(daemon) == 0 and client.info()["memory_used"] == 0)


def test_the_areas_of_a_killed_caller_go_although_its_child_lives(start_daemon):
    daemon = start_daemon()
    script = f"""
import os, sys, numd, numpy as np
client = numd.Client({daemon.url!r})
client.put("x", np.ones(100_000))
if os.fork() == 0:
    print(open("/proc/self/maps").read().count("memfd:numd"), flush=True)
sys.stdin.read()
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as caller:
        assert caller.stdout.readline() == b"0\n"
        assert areas(daemon) == 1
        caller.kill()
        eventually(lambda: areas(daemon) == 0, seconds=5)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_has_areas_of_its_own(client):
    def squares_are_right(seed):
        x = noise(1_200_000, seed=seed)
        return all(same(*client.call("mul", a=x, b=x).values(), x * x) for _ in range(5))

    assert squares_are_right(0)
    if (child := os.fork()) == 0:
        try:
            os._exit(0 if squares_are_right(1) else 1)
        finally:
            os._exit(2)
    assert squares_are_right(2)
    assert os.waitpid(child, 0)[1] == 0
    assert wire_bytes(client) < 100_000


def test_a_restart_changes_no_result_and_brings_new_areas(start_daemon, held):
    daemon, x = start_daemon(), noise(200_000)
    with daemon.client() as client:
        (before,) = client.call("mul", a=held(x), b=held(x)).values()
        daemon.restart()
        with pytest.raises(numd.Restarted):
            client.put("x", held(x))
        client.accept_restart()
        client.put("x", held(x))
        assert same(before, x * x) and wire_bytes(client) < 100_000


def test_staging_never_keeps_out_what_would_fit_if_sent(start_daemon, held):
    with start_daemon("--memory", "64MiB").client() as client:
        x = noise(MIB // 2)
        client.put("x", held(x))
        client.zeros("ballast", 60 * MIB, "u8")
        client.put("y", held(x))
        assert same(client.get("y"), x)
        with pytest.raises(numd.QuotaExceeded):
            client.put("z", held(x))


# ---- Sending is the fall-back ----


def test_a_daemon_whose_socket_is_out_of_reach_is_asked_once(start_daemon, tmp_path, held):
    daemon, x = start_daemon("--map-socket", tmp_path / "map"), noise(200_000)
    (tmp_path / "map").unlink()
    with daemon.client() as client:
        for _ in range(3):
            assert same(client.get(client.put("x", held(x))), x)
        assert areas(daemon) == 1 and wire_bytes(client) > 6 * x.nbytes


@pytest.mark.parametrize("word", ["0", "False"])
def test_the_variable_turns_staging_off(daemon, monkeypatch, word):
    monkeypatch.setenv("NUMD_STAGING", "maybe")
    with pytest.raises(ValueError, match="NUMD_STAGING"):
        daemon.client()
    monkeypatch.setenv("NUMD_STAGING", word)
    with daemon.client() as client:
        client.delete(client.put("x", noise(200_000)))
        assert wire_bytes(client) > 800_000


def test_after_a_lost_reply_the_inputs_are_sent(staged, relay, sender, held):
    a = spd(70, 61)
    staged.cholesky(held(a))
    relay.cut_reply("/v1/ops/cholesky")
    assert same(staged.cholesky(held(a)), sender.cholesky(a))
    relay.cut_reply("/v1/ops/cholesky")
    with pytest.raises(numd.ConnectionFailed):
        staged.cholesky(held(a), store="l")
    assert relay.count("/v1/ops/cholesky") == 4


def test_a_step_whose_reply_is_lost_is_taken_once(staged, relay):
    optimizer = staged.define_optimizer("o", "sgd", [staged.zeros("w", 100_000, "f32")], lr=1.0)
    relay.cut_reply("/step")
    assert optimizer.step({"w": np.ones(100_000, np.float32)}).applied
    assert (staged.get("w") == -1).all()


def test_an_area_that_goes_before_its_request_arrives_is_done_without(staged, relay, daemon, held):
    x = noise(200_000)
    staged.put("x", held(x))
    relay.before_request = lambda head: (
        "X-Numd-Staging" in head and ask(staged, "DELETE", f"/v1/clients/{staged.name}")
    )
    staged.put("y", held(x))
    relay.before_request = lambda head: None
    assert relay.count("PUT /v1/buffers/y") == 2 and same(staged.get("y"), x)


@pytest.fixture
def one_interrupt():
    """Only the first SIGINT raises. It does so even in a background job, which ignores them."""

    def interrupt(*_):
        signal.signal(signal.SIGINT, lambda *_: None)
        raise KeyboardInterrupt

    inherited = signal.signal(signal.SIGINT, interrupt)
    yield
    signal.signal(signal.SIGINT, inherited)


def test_an_interrupted_call_gives_up_its_area(one_interrupt, staged, relay, held):
    x, y = noise(200_000), noise(200_000, seed=1)
    heads, resume = [], threading.Event()

    def interrupt_caller(head):
        if "/v1/ops/mul" in head:
            heads.append(head)
            # A signal that comes just before the caller begins to wait does not wake it.
            while not resume.wait(0.05):
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    relay.before_request = interrupt_caller
    with pytest.raises(KeyboardInterrupt):
        staged.call("mul", a=held(x), b=held(x))
    resume.set()
    assert same(*staged.call("mul", a=held(y), b=held(y)).values(), y * y)
    assert len({head.partition("X-Numd-Staging")[2][:20] for head in heads}) == 2


def test_the_interpreter_does_not_end_while_a_thread_frees_an_area(start_daemon):
    """A client that is left open is closed at exit, which wakes the threads that hold its areas."""
    script = f"""
import atexit, gc, os, time
atexit.register(time.sleep, 0.2)  # It runs last, and lets those threads get going.
import numpy as np, numd
from numd._areas import Area

class SlowToFree:
    def __del__(self, write=os.write, sleep=time.sleep):
        write(1, b"(")
        sleep(0.6)
        write(1, b")")

client = numd.Client({start_daemon().url!r})
client.put("x", np.ones(100_000))
next(each for each in gc.get_objects() if type(each) is Area).tensor = SlowToFree()
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True)
    assert done.stdout in (b"", b"()")
