"""The [routes] and [replay] sections."""

import re
from math import inf
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

from msgspec import Meta
from msgspec.structs import replace

from capkit.apis import LIVE_APIS
from capkit.apis.http import usual_thinking_field
from capkit.config.costs import check_prices
from capkit.config.section import Section

Api = Literal["messages", "chat", "responses"]

DEFAULT_MAX_USD = 25.0
FOLLOW_UP_SHARE = 0.05  # of the cap; at the default, enough for a few routes on any but the dearest models

_VARIABLE = re.compile(r"[A-Za-z_][A-Za-z0-9_]{0,63}")
_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_TOKEN_IN_PATH = re.compile(r"[^/]{20,}|[^/]*(key|token|secret|sk-)[^/]*", re.IGNORECASE)


class FromEnv(Section, frozen=True):
    """A header value that is read from an environment variable."""

    env: str


class Route(Section, frozen=True, omit_defaults=True):
    """One way to reach a model. Defaults stay out of its fingerprint, so a later release can add a key."""

    api: Api
    base_url: str | None = None
    call: str | None = None  # "module:function", in place of HTTP
    key_env: str | None = None
    key_header: str | None = None
    model: str | None = None
    models: dict[str, str] = {}
    headers: dict[str, str | int | bool | FromEnv] = {}
    body: dict[str, Any] = {}
    thinking_field: Literal["thinking", "reasoning"] | None = None  # None: as is usual for the host
    prices: dict[str, Any] = {}
    simulated: bool = False

    def __post_init__(self) -> None:
        if (self.base_url is None) == (self.call is None):
            raise ValueError('give either `base_url` or `call = "module:function"`')
        if self.base_url is not None:
            _check_url(self.api, self.base_url)
        if self.model and self.models:
            raise ValueError("give either `model` or `models`")
        variables = [self.key_env, *(value.env for value in self.headers.values() if isinstance(value, FromEnv))]
        if not all(name is None or _VARIABLE.fullmatch(name) for name in variables):
            raise ValueError("`key_env` and `env` take the name of an environment variable, never the key itself")
        if not all(_HEADER_NAME.fullmatch(name) for name in [*self.headers, self.key_header or "x"]):
            raise ValueError("a header's name may hold only letters, digits and dashes")
        check_prices(self.prices)

    def identity(self) -> "Route":
        """The route without its key and prices, which may change while a run is unfinished."""
        return replace(self, key_env=None, key_header=None, prices={})

    def model_for(self, requested: str | None) -> str | None:
        """The model to ask this route for."""
        return self.model or self.models.get(requested or "", requested)

    @property
    def takes_thinking_in(self) -> str:
        """The field in which a translated request asks this route for thinking."""
        return self.thinking_field or usual_thinking_field(self.host)

    @property
    def url(self) -> str:
        """The endpoint. It may hold secrets: show `public_url`."""
        parts = urlsplit(self.base_url or "")
        return parts._replace(path=parts.path.rstrip("/") + LIVE_APIS[self.api].endpoint).geturl()

    @property
    def host(self) -> str:
        """The host and port, or the function, that answers."""
        return "sandbox" if self.simulated else self.call or urlsplit(self.url).netloc.rpartition("@")[2]

    @property
    def public_url(self) -> str:
        """The endpoint without user, password, query, or path segments that look like tokens."""
        if self.call or self.simulated:
            return self.host
        parts = urlsplit(self.url)
        path = "/".join("***" if _TOKEN_IN_PATH.fullmatch(piece) else piece for piece in parts.path.split("/"))
        return f"{parts.scheme}://{self.host}{path}"


def _check_url(api: str, base_url: str) -> None:
    try:
        parts = urlsplit(base_url)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and " " not in base_url
    except ValueError:
        valid = False
    if not valid:
        raise ValueError("`base_url` must look like https://host or http://host:port/path")
    endpoint = LIVE_APIS[api].endpoint
    for ending in (endpoint, *(["/v1"] if api == "messages" else [])):
        if parts.path.rstrip("/").endswith(ending):
            raise ValueError(f"take `{ending}` off the end of `base_url`: capkit adds `{endpoint}`, as the SDK does")


class Replay(Section, frozen=True):
    """How calls are sent."""

    concurrency: Annotated[int, Meta(ge=1, le=1024)] = 8
    max_usd: Annotated[float, Meta(ge=0)] | None = None  # None: DEFAULT_MAX_USD, of which simulated calls use none
    retries: Annotated[int, Meta(ge=0, le=20)] = 4
    timeout_s: Annotated[float, Meta(gt=0)] = 600
    stall_s: Annotated[float, Meta(gt=0)] = 300  # the longest silence inside a stream
    stream: bool | None = None  # None: as each row was recorded
    output_limit: Annotated[int, Meta(ge=1)] = 4096  # only where a translation needs one that the row lacks
    repeat_share: Annotated[float, Meta(ge=0, le=1)] = 0.04
    seed: int = 0
    isolate_caches: bool = True
    allow_side_effects: bool = False
    follow_ups: bool = True  # a few more calls, where a route missed the cache more than the baseline
    wait_for_expiry: bool = True  # among them, some after the short lifetime, where usage hides the lifetime

    def cap_usd(self, simulated: bool) -> float:
        """The most that a run may spend."""
        return self.max_usd if self.max_usd is not None else inf if simulated else DEFAULT_MAX_USD
