"""The cases call every route and op with success, as a fuzzer seldom does. So they are what shows
that /openapi.json leaves nothing out, and describes good requests and their replies."""

import json
import re
from functools import reduce

import pytest
from cases import CASES

jsonschema = pytest.importorskip("jsonschema")


def find_operation(description, line):
    method, target = line.split()
    path = target.partition("?")[0].replace("/versions/1", "")
    for pattern, operations in description["paths"].items():
        if re.fullmatch(re.sub(r"{\w+}", "[^/]+", pattern), path) and method.lower() in operations:
            return operations[method.lower()]
    pytest.fail(f"{line} is not described")


def check(description, part, value):
    """part is a request's body or a response."""
    if "$ref" in part:
        part = reduce(dict.get, part["$ref"].split("/")[1:], description)
    schema = part["content"]["application/json"]["schema"]
    jsonschema.Draft202012Validator(schema | {"components": description["components"]}).validate(
        value
    )


def test_every_case_is_as_described(start_rig):
    rig = start_rig()
    description = rig.watcher.expect("GET /openapi.json").json()
    for case in CASES.values():
        rig.begin(case)
        for request in case.others:
            rig.prepare(request)
        operation = find_operation(description, case.request.line)
        if isinstance(case.request.body, dict | list):
            check(description, operation["requestBody"], json.loads(json.dumps(case.request.body)))
        reply = rig.victim.send(case.request)
        response = operation["responses"][str(reply.status)]
        if reply.body.startswith(b'{"') and reply.body.rstrip().endswith(b"}"):
            check(description, response, reply.json())
        rig.end()
