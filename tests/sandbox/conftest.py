import http.client
import json
from contextlib import closing
from types import SimpleNamespace

import pytest

from capkit.apis.streams import assemble_stream
from capkit.sandbox import serve_provider

PATHS = {"messages": "/v1/messages", "chat": "/v1/chat/completions", "responses": "/v1/responses"}


@pytest.fixture(scope="session")
def post():
    """Send a body to an API or a path. `cut` says that the connection dropped; `body` is the answer, assembled."""

    def send(url, body, api="messages", headers=None, query=""):
        with closing(http.client.HTTPConnection(url.removeprefix("http://"), timeout=10)) as connection:
            data = body if isinstance(body, bytes) else json.dumps(body)
            connection.request("POST", PATHS.get(api, api) + query, data, headers or {})
            response = connection.getresponse()
            try:
                text, cut = response.read().decode(errors="replace"), False
            except http.client.IncompleteRead as error:
                text, cut = error.partial.decode(), True
        is_framed = "amazon" in response.headers["content-type"]
        parsed = None if cut or is_framed else assemble_stream(text)
        return SimpleNamespace(status=response.status, headers=response.headers, text=text, cut=cut, body=parsed)

    return send


@pytest.fixture(scope="session")
def asking():
    """A Messages request with one user turn."""

    def request(content, **fields):
        turns = [{"role": "user", "content": content}]
        return {"model": "claude-sonnet-4-6", "max_tokens": 4000, "messages": turns, **fields}

    return request


@pytest.fixture(scope="session")
def weather():
    days = {"type": "integer", "minimum": 1, "maximum": 7}
    properties = {"city": {"type": "string"}, "unit": {"enum": ["celsius", "fahrenheit"]}, "days": days}
    schema = {"type": "object", "properties": properties, "required": ["city"], "additionalProperties": False}
    return {"name": "get_weather", "description": "The forecast.", "input_schema": schema}


@pytest.fixture(scope="module")
def provider():
    with serve_provider(pace=0) as served:
        yield served
