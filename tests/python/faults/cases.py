"""A call of every route and every op, each with the least that it needs beforehand."""

import io
import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import safetensors.numpy
from faulty import SAFETENSORS, Request
from interop_requests import INTEROP

STATES = Path(__file__).parents[2] / "fixtures/format1"
AS_JOB = {"Prefer": "respond-async"}
AS_RAW = {"Accept": "application/octet-stream"}


@dataclass(frozen=True)
class Case:
    request: Request
    setup: tuple = ()
    watch: tuple = ()  # what shows its effects, besides the buffers and the files
    others: tuple = ()  # the other workers' requests, which a failure may discard
    # Host memory may come and go in the background, or stay as a spare after a failure.
    keeps_spares: bool = False
    # If a failure may leave part of the work done: what comes before the repeat that finishes it.
    mending: tuple = ()
    stride: int = 1  # of so many calls, only one is made to fail


def npy(array):
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


def tensor(dtype, *shape):
    """Small whole numbers in no order. Odd sizes leave tails for a kernel to forget."""
    return {"dtype": dtype, "shape": shape, "data": [i * 5 % 7 for i in range(np.prod(shape))]}


# ---- Ops. Each stores its first output over a buffer that exists. ----

SPD = [[4, 2, 0], [2, 3, 1], [0, 1, 5]]
LOWER = [[2, 0, 0], [1, 3, 0], [0, 1, 4]]
X, X8 = tensor("f32", 3, 7), tensor("i8", 3, 7)
SPARSE = {"x": tensor("f32", 7), "topk_block": 4, "k": 1}
PICKED = SPARSE | {"indices": [2, 1]}
NIBBLES = {"q": tensor("u8", 11), "absmax": [2]}
OPS = {
    "cholesky": ("factor", {"a": [SPD, np.zeros((3, 3)).tolist()], "jitter": 0.1}),
    "cholesky_solve": ("x", {"factor": LOWER, "b": X}),
    "spd_solve": ("x", {"a": SPD, "b": [1, 2, 3]}),
    "triangular_solve": ("x", {"factor": LOWER, "b": X, "transpose": True}),
    "cholesky_inverse": ("inverse", {"factor": LOWER}),
    "cholesky_logdet": ("logdet", {"factor": LOWER}),
    "quantize": ("q", {"x": tensor("f16", 131), "format": "nf4", "nested": True}),
    "dequantize": ("x", NIBBLES | {"format": "fp4", "out_shape": [21]}),
    "linear": ("y", {"x": X, "weight": X, "bias": [1, 2, 3]}),
    "linear_4bit": ("y", NIBBLES | {"x": X, "out_features": 3}),
    "int8_statistics": ("row_absmax", {"x": X, "threshold": 6}),
    "int8_quantize": ("q", {"x": X, "threshold": 6, "scheme": "double"}),
    "int8_matmul": ("y", {"a": X8, "b": X8, "transpose_a": True}),
    "int8_dequantize": ("x", {"q": X8, "row_absmax": [1, 2, 3]}),
    "linear_int8": ("y", {"x": X, "q": X8, "row_absmax": [1, 2, 3]}),
    "int8_columns": ("values", {"a": X8, "indices": [6, 0]}),
    "convert_layout": ("a", {"a": X8, "out_layout": "col_turing"}),
    "spmm": ("y", {"rows": [2, 0], "columns": [1, 1], "values": [1, 2], "b": X, "out_rows": 4}),
    "estimate_quantiles": ("quantiles", {"x": tensor("f32", 301), "num_quantiles": 5}),
    "histogram_scatter_add": ("histogram", {"histogram": X, "rows": 1, "columns": 2, "values": 3}),
    "percentile_clipping": ("gnorm_scale", {"grad": X}),
    "fill": ("x", {"out_shape": [5], "value": 2}),
    "arange": ("x", {"out_shape": [5], "out_dtype": "i8"}),
    "mul": ("y", {"a": X, "b": X8}),
    "block_topk": ("indices", SPARSE),
    "sparse_gather": ("values", PICKED),
    "sparse_scatter": ("x", PICKED | {"values": [8, 9]}),
    "sparse_zero": ("x", PICKED),
    "minmax4_quantize": ("codes", {"x": X, "quant_block": 8}),
    "minmax4_dequantize": ("x", {"codes": tensor("u8", 3), "lo": [0], "hi": [1]}),
    "fisher_solve": ("y", {"x": X, "window": X, "damp": 1}),
}
W = Request("PUT /v1/buffers/w", X)
CASES = {
    op: Case(Request(f"POST /v1/ops/{op}", call | {"store": {output: "w"}}), (W,))
    for op, (output, call) in OPS.items()
}

# The paths through an op that its row above does not take.
STORED = (Request("PUT /v1/buffers/a", SPD), Request("PUT /v1/buffers/l", LOWER))
CASES |= {
    name: Case(Request(f"POST /v1/ops/{line}", call), STORED)
    for name, (line, call) in {
        "factor_stored": ("cholesky?a=@a&store.factor=l", None),
        "solve_stored": ("cholesky_solve?factor=@l", {"b": X}),
        "solve_unchecked": ("cholesky_solve?factor=@a&upper=true&check=false", {"b": X}),
        "solve_singular": ("spd_solve?jitter=0.1", {"a": [[2, 2], [2, 2]], "b": [1, 2]}),
        "quantiles_exact": ("estimate_quantiles?num_quantiles=5", {"x": list(range(9001))}),
        "quantize_fp4": ("quantize?format=fp4", {"x": X}),
        "dequantize_own_code": ("dequantize", NIBBLES | {"code": tensor("f32", 16)}),
    }.items()
}

# ---- Programs ----

PROGRAM = {
    "inputs": {"a": {"buffer": "a"}, "b": X},
    "calls": [
        {"op": "cholesky", "a": "a", "as": "l"},
        {"op": "cholesky_solve", "factor": "l", "b": "b", "as": "x"},
        {"op": "mul", "a": "x", "b": "x", "as": "y"},
        {"op": "quantize", "x": "y", "as": "q"},
    ],
    "return": ["q.absmax", "b"],
    "store": {"l": "l", "y": "y"},
}
IN_A_FILE = {"calls": [{"op": "mul", "a": "x", "b": "x", "as": "y"}], "return": ["y"]}
PROGRAM_FILE = safetensors.numpy.save({"x": np.ones(3)}, {"numd": json.dumps(IN_A_FILE)})
CASES |= {
    "program": Case(Request("POST /v1/programs", PROGRAM), STORED),
    "program_job": Case(Request("POST /v1/programs", PROGRAM, AS_JOB), STORED),
    "program_file": Case(Request("POST /v1/programs", PROGRAM_FILE)),
}

# ---- Formats, buffers and jobs ----

MAPPED = Request("PUT /v1/buffers/w?mappable=true", X)
STREAMED = Request("PUT /v1/buffers/w?zeros=true&dtype=u8&shape=300001")
CHECKPOINT = safetensors.numpy.save({"w": np.ones((3, 7), "f4"), "b": np.arange(3)})
CONDITIONS = {"If-Match": "*", "If-None-Match": '"other"'}
SUBMIT = Request("POST /v1/ops/cholesky", {"a": SPD}, AS_JOB)
FINISHED = (SUBMIT, Request("POST /v1/sync"))
CASES |= {
    "health": Case(Request("GET /healthz")),
    "readiness": Case(Request("GET /readyz")),
    "metrics": Case(Request("GET /metrics"), (W, Request("POST /v1/snapshots"))),
    "status_page": Case(Request("GET /")),
    "info": Case(Request("GET /v1/info")),
    "list_ops": Case(Request("GET /v1/ops")),
    "call_npy": Case(Request("POST /v1/ops/cholesky", npy(np.asfortranarray(SPD, ">f4")))),
    "call_safetensors": Case(Request("POST /v1/ops/int8_statistics?x=@w", None, SAFETENSORS), (W,)),
    "call_utf16": Case(Request("POST /v1/ops/cholesky", f'{{"a": {SPD}}}'.encode("utf-16"))),
    "put_new": Case(Request("PUT /v1/buffers/w?dtype=f16&ttl=900", npy(np.ones(3)))),
    "put_unsigned": Case(Request("PUT /v1/buffers/w", npy(np.arange(5, dtype="u2"))), (W,)),
    "put_zeros": Case(STREAMED, (W,)),
    "put_mappable": Case(MAPPED),
    "put_over_mappable": Case(Request("PUT /v1/buffers/w?dtype=f32&shape=3,7", bytes(84),
                                      {"Content-Type": "application/octet-stream"}), (MAPPED,)),
    "patch": Case(Request("PATCH /v1/buffers/w?offset=4", bytes(range(1, 9))), (W,)),
    "get": Case(Request("GET /v1/buffers/w"), (W,)),
    "get_range": Case(Request("GET /v1/buffers/w", None, AS_RAW | {"Range": "bytes=4-"}), (W,)),
    "get_streamed": Case(Request("GET /v1/buffers/w", None, AS_RAW), (STREAMED,)),
    "map": Case(Request("GET /v1/buffers/w?view=map"), (MAPPED,)),
    "host_area": Case(Request("POST /v1/staging?bytes=1"), keeps_spares=True),
    "device_area": Case(Request("POST /v1/staging?bytes=1&memory=device"), keeps_spares=True),
    "delete": Case(Request("DELETE /v1/buffers/w"), (W,)),
    "delete_if": Case(Request("DELETE /v1/buffers/w", None, CONDITIONS), (W,)),
    "list": Case(Request("GET /v1/buffers"), (W,)),
    "get_checkpoint": Case(Request("GET /v1/buffers", None, SAFETENSORS), (W,)),
    "post_checkpoint": Case(Request("POST /v1/buffers", CHECKPOINT), (W,)),
    "post_mappable_checkpoint": Case(Request("POST /v1/buffers?mappable=1", CHECKPOINT), (MAPPED,)),
    "job": Case(Request("POST /v1/ops/mul?a=@w&b=@w&store.y=w", None, AS_JOB), (W,)),
    "get_job": Case(Request("GET /v1/jobs/{job}"), FINISHED),
    "delete_job": Case(Request("DELETE /v1/jobs/{job}"), FINISHED, ("GET /v1/jobs/{job}",)),
    "sync": Case(Request("POST /v1/sync"), FINISHED),
}  # fmt: skip

# ---- Optimizers ----

STATE = ("GET /v1/optimizers/o/state",)
PARAMETERS = (W, Request("PUT /v1/buffers/b", tensor("bf16", 5)))
GRADS = {"grads": {"w": X, "b": [1, 2, 3, 4, 5]}}


def define(algorithm, **settings):
    definition = {"algorithm": algorithm, "params": ["w", "b"], "lr": 0.5, **settings}
    return Request("PUT /v1/optimizers/o", definition)


def step(headers=None, **arguments):
    return Request("POST /v1/optimizers/o/step", GRADS | arguments, headers or {})


def of_optimizer(request, *setup, others=()):
    return Case(request, (*PARAMETERS, *setup), STATE, others)


def grow(algorithm, **settings):
    """Adds a group to an optimizer that has taken a step."""
    groups = {"groups": [{"params": ["b"], "lr": 1}, {"params": ["w"]}]}
    setup = define(algorithm, params=["w"], **settings), step(grads={"w": X})
    return of_optimizer(Request("PUT /v1/optimizers/o/groups", groups), *setup)


ADAM = define("adam", state="blockwise8", min_8bit_size=8)
TEAM = define("adam", workers=2)
# The second request has its turn only once the job has joined the round.
FIRST_WORKER = (step(AS_JOB, worker=0, step=1), Request("GET /v1/optimizers/o"))
CASES |= {
    "define": of_optimizer(ADAM),
    "define_paged": of_optimizer(define("mfac", m=3, paged=True)),
    "redefine": of_optimizer(define("sgd", momentum=0.5), define("sgd"), step()),
    "grow": grow("adam", state="blockwise8", min_8bit_size=4),
    "grow_microadam": grow("microadam", m=3, density=0.3),
    "grow_sparse_mfac": grow("sparse_mfac", m=3, damp=1, density=0.5, topk_block=2),
    "get_optimizer": of_optimizer(Request("GET /v1/optimizers/o"), ADAM),
    "list_optimizers": of_optimizer(Request("GET /v1/optimizers"), ADAM),
    "delete_optimizer": of_optimizer(Request("DELETE /v1/optimizers/o"), ADAM),
    "export": of_optimizer(Request("GET /v1/optimizers/o/state?return=params"), ADAM),
    "step": of_optimizer(step(amsgrad=True, groups=[{"lr": 1}]), define("adam")),
    "step_returning": of_optimizer(step(**{"return": "params"}), ADAM),
    "step_job": of_optimizer(step(AS_JOB), define("lamb", percentile_clipping=5)),
    "step_microadam": of_optimizer(step(), define("microadam", m=3, density=0.3)),
    "step_mfac": of_optimizer(step(), define("mfac", m=3, damp=1)),
    "step_sparse_mfac": of_optimizer(step(), define("sparse_mfac", m=3, damp=1, density=0.3)),
    "step_last_worker": of_optimizer(step(worker=1, step=1), TEAM, others=FIRST_WORKER),
    "withdraw": of_optimizer(
        Request("DELETE /v1/optimizers/o/waiting?worker=0"), TEAM, others=FIRST_WORKER
    ),
}
CASES |= {
    f"import_{name}": Case(
        Request("PUT /v1/optimizers/o/state", (STATES / f"{name}.safetensors").read_bytes()),
        watch=STATE,
    )
    for name in ("master", "sparse_mfac")
}

# ---- Pruners ----

MASK = [1, 1, 0, 1, 1, 1, 1]
# Left open, paged would turn true when the device's allocation fails, and the reply would differ.
PRUNER = Request("PUT /v1/pruners/p?size=7&m=3&block=4&damp=1&paged=false", {"mask": MASK})
GRADIENTS = Request("POST /v1/pruners/p/gradients", {"gradients": X})
SEVEN = tensor("f32", 7)


def of_pruner(request, *setup):
    return Case(request, setup, ("GET /v1/pruners", "POST /v1/pruners/p/terms"))


CASES |= {
    "define_pruner": of_pruner(PRUNER),
    "replace_pruner": of_pruner(PRUNER, PRUNER, GRADIENTS),
    "gradients": of_pruner(GRADIENTS, PRUNER),
    "get_pruner": of_pruner(Request("GET /v1/pruners/p"), PRUNER),
    "list_pruners": of_pruner(Request("GET /v1/pruners"), PRUNER),
    "delete_pruner": of_pruner(Request("DELETE /v1/pruners/p"), PRUNER),
}
CASES |= {
    f"pruner_{route}": of_pruner(Request(f"POST /v1/pruners/p/{route}", call), PRUNER, GRADIENTS)
    for route, call in {
        "prune": {"weights": SEVEN, "sparsity": 0.5, "store": {"mask": "m"}},
        "solve": {"b": SEVEN},
        "terms": {},
    }.items()
}

CASES |= {name: Case(request) for name, request in INTEROP.items()}
# Nearly all of its thousands of allocations are the JSON parser's.
CASES["openapi"] = Case(INTEROP["openapi"], stride=13)

# ---- Owners and runs ----

SNAPSHOT = Request("POST /v1/snapshots")
AS_OWNER = {"X-Numd-Owner": "me"}
PARTS = {
    "tensors": {"model/w": {"buffer": "w"}},
    "optimizers": {"sgd": {"name": "o", "keys": ["0"]}},
}


def owned(line, body=None):
    return Request(line, body, AS_OWNER)


def take(number, query="&wait=true", **tensors):
    sources = PARTS | {"tensors": PARTS["tensors"] | tensors}
    metadata = {"sources": json.dumps(sources), "aliases": '{"model/tied": "model/w"}'}
    body = safetensors.numpy.save({"loader/at": np.arange(3)}, metadata)
    return owned(f"POST /v1/runs/r/checkpoints?step={number}{query}", body)


def of_run(request, *setup, **traits):
    """The snapshot comes first, since it finishes what the daemon does in the background."""
    watch = (SNAPSHOT.line, "GET /v1/runs", "GET /v1/runs/r/checkpoint", *STATE)
    return Case(request, (OWNER, *setup), watch, keeps_spares=True, **traits)


OWNER = Request("PUT /v1/owners/me?host=here&process=1")
SGD, STEP = define("sgd", params=["w"], momentum=0.5), step(grads={"w": X})
TRAINED = (W, SGD, STEP)
CLAIM = owned("PUT /v1/optimizers/o/owner?temporary=true")
OPEN = owned("PUT /v1/runs/r", {"bytes": 1000, "optimizers": ["o"]})
TAKEN = (*TRAINED, OPEN, take(1))
RESTORE = Request("POST /v1/runs/r/restore", PARTS | {"return": ["loader/at"]})
CASES |= {
    "register_owner": Case(OWNER),
    "end_owner": of_run(Request("DELETE /v1/owners/me"), *TAKEN, CLAIM),
    "claim_optimizer": of_run(CLAIM, *TRAINED),
    "open_gate": of_run(owned("PUT /v1/optimizers/o/gate"), *TRAINED, CLAIM),
    "release_optimizer": of_run(owned("DELETE /v1/optimizers/o/owner"), *TRAINED, CLAIM),
    "claim_run": of_run(OPEN),
    "claim_rank": of_run(owned("PUT /v1/runs/r?rank=1")),
    "release_run": of_run(owned("DELETE /v1/runs/r/owner"), *TAKEN),
    "get_run": of_run(Request("GET /v1/runs/r"), *TAKEN),
    "list_runs": of_run(Request("GET /v1/runs"), *TAKEN),
    "delete_run": of_run(owned("DELETE /v1/runs/r"), *TAKEN, mending=(OWNER,)),
    "take": of_run(take(2), *TAKEN),
    "run_snapshot": of_run(SNAPSHOT, *TAKEN),
    "export_part": of_run(Request("GET /v1/runs/r/checkpoint?part=model"), *TAKEN),
    "checkpoint_info": of_run(Request("GET /v1/runs/r/checkpoint?view=info"), *TAKEN),
    "restore": of_run(RESTORE, *TAKEN, STEP, mending=(SGD,)),
}

# These need a daemon whose host memory is too small for their checkpoints.
LITTLE_HOST_MEMORY = ("--host-memory", "64KiB")
TOO_LARGE = (*TRAINED, Request("PUT /v1/buffers/big?zeros=true&dtype=u8&shape=65536"), OPEN)
ON_DISK = (*TOO_LARGE, take(1, big={"buffer": "big"}))
DISK_CASES = {
    "take": of_run(take(2, big={"buffer": "big"}), *ON_DISK),
    "restore": of_run(RESTORE, *ON_DISK, STEP, mending=(SGD,)),
    "delete": of_run(owned("DELETE /v1/runs/r"), *ON_DISK, mending=(OWNER,)),
}

# ---- Snapshots and clients ----

CASES |= {
    "first_snapshot": of_optimizer(SNAPSHOT, define("mfac", m=3)),
    "next_snapshot": of_optimizer(SNAPSHOT, ADAM, SNAPSHOT, step()),
    "empty_snapshot": Case(SNAPSHOT, (W, SNAPSHOT, Request("DELETE /v1/buffers/w"))),
    "list_clients": Case(Request("GET /v1/clients"), (W,)),
    "delete_client": of_optimizer(Request("DELETE /v1/clients/{client}"), ADAM, SNAPSHOT),
}
