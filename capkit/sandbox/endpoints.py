"""What is served at each path: how a request there is read, and how its answer, stream or error is written."""

import re
from collections.abc import Callable, Iterable
from typing import NamedTuple
from urllib.parse import unquote

import orjson
from aiohttp import web

from capkit.sandbox import answers, bedrock, gemini
from capkit.sandbox.requests import as_messages, as_provider_reads, without
from capkit.sandbox.serving import Json, Refused, error_body

OPENAI_APIS = ("chat", "responses")
# How a path ends, its API and its cloud. The first match wins, whatever base the client put in front.
_PATHS = [
    (r"/models/(?P<model>[^/]+):(generate|(?P<stream>stream)Generate)Content", "gemini", "google"),
    (r"/publishers/anthropic/models/(?P<model>[^/]+):(raw|streamRaw)Predict", "messages", "google"),
    (r"/model/(?P<model>[^/]+)/converse(?P<stream>-stream)?", "converse", "aws"),
    (r"/model/(?P<model>[^/]+)/invoke(?P<stream>-with-response-stream)?", "messages", "aws"),
    (r"/openai/deployments/(?P<model>[^/]+)/chat/completions", "chat", "azure"),
    (r"/messages", "messages", None),
    (r"/chat/completions", "chat", None),
    (r"/responses", "responses", None),
]


class Endpoint(NamedTuple):
    """One request's API, and what its URL says beside that."""

    api: str
    cloud: str | None = None  # set where the path names the model
    model: str | None = None
    stream: bool | None = None  # None where the body says
    as_array: bool = False  # Gemini's stream without `alt=sse`: a JSON array, here of one chunk

    @property
    def stream_type(self) -> str:
        """The content type of a stream."""
        return "application/vnd.amazon.eventstream" if self.cloud == "aws" else "text/event-stream"

    def read(self, raw: bytes) -> Json:
        """The body, with `model` and `stream` in it wherever the URL gave them."""
        body = orjson.loads(raw)
        is_hosted_claude = self.cloud and self.api == "messages"
        if is_hosted_claude and "anthropic_version" not in body:
            raise Refused("anthropic_version: Field required")
        for name, forbidden in (("model", is_hosted_claude), ("stream", self.stream is not None)):
            if forbidden and name in body:
                raise Refused(f"{name}: Extra inputs are not permitted")
        if is_hosted_claude:
            del body["anthropic_version"]
        return body | without({"model": self.model, "stream": self.stream}, ())

    def as_messages(self, body: Json, lenient: bool) -> Json:
        """A body that `read` gave, in Messages form. If `lenient`, OpenAI's APIs are read as their provider does."""
        if self.api == "gemini":
            return gemini.as_messages(body)
        if self.api == "converse":
            return bedrock.as_messages(body)
        return (as_provider_reads if lenient else as_messages)(self.api, body)

    def whole(self, message: Json, body: Json, native: bool) -> Json | list[Json]:
        """A Messages answer as this API's unstreamed one."""
        if self.api == "gemini":
            return [gemini.body_for(message)] if self.as_array else gemini.body_for(message)
        if self.api == "converse":
            return bedrock.body_for(message)
        return answers.body_for(self.api, message, body, native)

    def feed(self, body: Json, native: bool) -> Callable[[Json], Iterable[Json | str]]:
        """A function from each Messages event, in order, to this API's events."""
        if self.api == "gemini":
            return gemini.Stream().feed
        if self.api == "converse":
            return bedrock.Stream().feed
        return answers.stream_for(self.api, body, native)

    def encode(self, events: Iterable[Json | str]) -> bytes:
        """This API's events as they travel."""
        if self.cloud != "aws":
            return answers.encode(events, "\r\n" if self.api == "gemini" else "\n")
        sent = [event for event in events if isinstance(event, dict) and event.get("type") != "ping"]
        return b"".join(map(bedrock.frame, map(bedrock.chunk, sent) if self.api == "messages" else sent))

    def error(self, status: int, error: Json) -> tuple[int, Json, dict[str, str]]:
        """The status, body and headers for a Messages error."""
        if self.cloud != "aws" and self.api != "gemini":
            return status, error_body(self.api, error), {}
        status = 503 if status == 529 else status  # only Anthropic has a status of its own for overload
        if self.api == "gemini":
            return status, gemini.error_body(status, error["message"]), {}
        kind = bedrock.ERROR_TYPES.get(status, "InternalServerException")
        return status, {"message": error["message"]}, {"x-amzn-errortype": kind}


UNKNOWN = Endpoint("messages")  # in whose form a path that serves nothing is refused


def endpoint_of(http: web.BaseRequest) -> Endpoint | None:
    """What is served at a request's URL. A slash in a model's id must be percent-encoded, as the clouds require."""
    for ending, api, cloud in _PATHS:
        if match := re.search(f"{ending}/*$", http.rel_url.raw_path):
            if cloud == "azure" and "api-version" not in http.query:
                return None
            named = match.groupdict()
            stream = bool(named["stream"]) if "stream" in named else None
            as_array = api == "gemini" and bool(stream) and http.query.get("alt") != "sse"
            return Endpoint(api, cloud, cloud and unquote(named["model"]), stream and not as_array, as_array)
    return None


def account_of(http: web.BaseRequest) -> str:
    """The key that a request carries, in any provider's place for one. No key is checked."""
    keys = (*map(http.headers.get, ("x-api-key", "x-goog-api-key", "api-key")), http.query.get("key"))
    authorization = http.headers.get("authorization", "")
    signed = re.match(r"AWS4-\S+ Credential=([^/]+)", authorization)  # the rest differs on every call
    return next(filter(None, keys), signed[1] if signed else authorization.removeprefix("Bearer "))
