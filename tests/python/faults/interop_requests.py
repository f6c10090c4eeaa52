"""A call of each route that follows someone else's standard."""

import json
import struct

from faulty import Request

MATRIX = {"name": "a", "datatype": "FP32", "shape": [2, 2]}
MIXED = json.dumps(
    {
        "inputs": [
            MATRIX | {"parameters": {"binary_data_size": 16}},
            {"name": "b", "datatype": "FP32", "shape": [2], "data": [1, 2]},
        ],
        "outputs": [{"name": "x", "parameters": {"binary_data": True}}, {"name": "info"}],
        "parameters": {"store.x": "x"},
    }
).encode()
ASKED = ["", "/health/live", "/health/ready", "/models/mul", "/models/mul/ready"]
ASKED += ["/models/mul/versions/1", "/models/mul/versions/1/ready"]

INTEROP = {f"v2{path.replace('/', '_')}": Request(f"GET /v2{path}") for path in ASKED} | {
    "openapi": Request("GET /openapi.json"),
    "infer_json": Request(
        "POST /v2/models/cholesky/versions/1/infer", {"inputs": [MATRIX | {"data": [4, 2, 2, 3]}]}
    ),
    "infer_mixed": Request(
        "POST /v2/models/spd_solve/infer",
        MIXED + struct.pack("<4f", 4, 2, 2, 3),
        {"Inference-Header-Content-Length": len(MIXED)},
    ),
}
