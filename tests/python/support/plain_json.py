"""Sends requests as curl would. The Python client never sends bare lists."""

import http.client
import json
import urllib.error
import urllib.request
from contextlib import closing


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


def ask(client, method, path, body=None, **headers):
    """The bytes of the reply, for what the package has no method for."""
    with closing(http.client.HTTPConnection(client.url.removeprefix("http://"))) as connection:
        connection.request(method, path, body, {"X-Numd-Client": client.name, **headers})
        reply = connection.getresponse()
        assert reply.status < 300, reply.read()
        return reply.read()
