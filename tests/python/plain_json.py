"""Calls an op as curl would. The Python client never sends bare lists."""

import json
import urllib.error
import urllib.request


def post(client, op, body):
    request = urllib.request.Request(
        f"{client.url}/v1/ops/{op}", json.dumps(body).encode(), {"X-Numd-Client": client.name}
    )
    try:
        reply = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request)
    except urllib.error.HTTPError as refusal:
        reply = refusal
    with reply:
        return json.load(reply)
