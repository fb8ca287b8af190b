"""`[routes.NAME]`: how to reach a model, and the `for` tables by which one route reaches several providers."""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Any, Literal
from urllib.parse import quote, urlsplit

import msgspec
from msgspec import field
from msgspec.structs import replace

from capkit.apis.api import Cloud, Sending
from capkit.apis.clouds import CLOUD_OVERRIDES, cloud_host, cloud_of, provider_at, sending_at
from capkit.apis.http import is_credential, usual_thinking_field
from capkit.apis.values import merged
from capkit.config.sections import ApiName, Section, check_prices

_VARIABLE = re.compile(r"[A-Za-z_][A-Za-z0-9_]{0,63}")
_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_URL_WORD = re.compile(r"\w[\w.:-]*", re.ASCII)
_TOKEN_IN_PATH = re.compile(r"(?!\{model\})([^/]{20,}|[^/]*(key|token|secret|sk-)[^/]*)", re.IGNORECASE)
_ENDS_IN_VERSION = re.compile(r"/(v\d+(alpha|beta)?\d*)$")

OWN_KEYS = ""  # the table, beside those under `for`, that a route's own keys make
_ADDRESS = ("base_url", "call", "cloud", "region", "project", "api_version")
_CREDENTIALS = ("key_env", "key_header", "sign_in")
# A `for` table that sets one key of a pair unsets the route's other.
_EXCLUSIVE_KEYS = (("base_url", "call"), ("model", "models"), ("key_env", "sign_in"))


class FromEnv(Section, frozen=True):
    """A header value that is read from an environment variable."""

    env: str


class Route(Section, frozen=True, omit_defaults=True, dict=True):
    """One way to reach a model. Defaults stay out of its fingerprint, so a later release can add a key.

    A route with `for` tables may have no address of its own: ask `serving` for the one that a model takes.
    """

    api: ApiName = ""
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
    cloud: Cloud | None = None
    region: str | None = None
    project: str | None = None
    api_version: str | None = None
    sign_in: bool = False  # with the cloud's own credentials, in place of a key
    overrides: dict[str, dict[str, Any]] = field(default_factory=dict, name="for")  # by a pattern of models

    def __post_init__(self) -> None:
        if self.model and self.models:
            raise ValueError("give either `model` or `models`")
        variables = [self.key_env, *(value.env for value in self.headers.values() if isinstance(value, FromEnv))]
        if not all(name is None or _VARIABLE.fullmatch(name) for name in variables):
            raise ValueError("`key_env` and `env` take the name of an environment variable, never the key itself")
        if not all(_HEADER_NAME.fullmatch(name) for name in [*self.headers, self.key_header or "x"]):
            raise ValueError("a header's name may hold only letters, digits and dashes")
        check_prices(self.prices)
        if self._has_address or not self.overrides:
            self._check_address()

    @property
    def _has_address(self) -> bool:
        return bool(self.api and (self.base_url or self.call or self.platform))

    def _check_address(self) -> None:
        if not self.api:
            raise ValueError('give `api`, here or in tables such as `for."claude-*"`')
        if (self.base_url and self.call) or not (self.base_url or self.call or cloud_host(self.platform, self.region)):
            raise ValueError(
                "give `region`, or `base_url`"
                if self.platform == "bedrock"
                else 'give either `base_url` or `call = "module:function"`'
            )
        if self.cloud and (self.cloud, self.api) not in CLOUD_OVERRIDES:
            served = ", ".join(api for cloud, api in CLOUD_OVERRIDES if cloud == self.cloud)
            raise ValueError(f"the `api` at {self.cloud} is one of {served}")
        if not all(_URL_WORD.fullmatch(word or "x") for word in (self.region, self.project, self.api_version)):
            raise ValueError("`region`, `project` and `api_version` may hold only letters, digits, dots and dashes")
        if self.sign_in and (self.key_env or not self.platform):
            raise ValueError("`sign_in` goes with a `cloud`, in place of `key_env`")
        if not self.platform and (self.region or self.project):
            raise ValueError("`region` and `project` go with a `cloud`: bedrock or vertex")
        if self.sign_in and self.platform == "bedrock" and not self.region:
            raise ValueError("give `region`, for which calls to Bedrock are signed")
        if self.cloud == "vertex" and not self.project and (self.api != "gemini" or self.sign_in):
            raise ValueError("give `project`")
        if self.base_url is not None:
            _check_url(self.base_url, self.sending.endpoint)
        if (provider := provider_at(urlsplit(self._root).hostname)) and self.api not in provider.apis:
            raise ValueError(f"{urlsplit(self._root).hostname} has no `{self.api}` API: give that API's own `base_url`")

    @cached_property
    def tables(self) -> dict[str, "Route"]:
        """Each address as a route of its own, by the pattern of its models, in the order in which they are tried."""
        tables = {pattern: self.overridden(keys) for pattern, keys in self.overrides.items()}
        if self._has_address:
            tables[OWN_KEYS] = replace(self, overrides={}) if tables else self
        return tables

    def overridden(self, keys: dict[str, Any]) -> "Route":
        """The route with a `for` table's keys. One that names another host inherits no credential of this one's."""
        own = msgspec.to_builtins(replace(self, overrides={"": {}}))
        del own["for"]
        dropped = {one for pair in _EXCLUSIVE_KEYS for one in pair if not keys.keys().isdisjoint(pair)} - keys.keys()
        if (self.base_url or self.call or self.platform) and self._is_elsewhere(keys):
            dropped |= {*_ADDRESS, *_CREDENTIALS, "model", "body"}
            headers = own.get("headers", {}).items()
            own["headers"] = {name: v for name, v in headers if not (is_credential(name) or isinstance(v, dict))}
        return msgspec.convert(merged({key: value for key, value in own.items() if key not in dropped}, keys), Route)

    def _is_elsewhere(self, keys: dict[str, Any]) -> bool:
        if "base_url" in keys:
            return urlsplit(str(keys["base_url"])).netloc != urlsplit(self._root).netloc
        implied = cloud_of(keys.get("api")) if "region" in keys else None
        return "call" in keys or keys.get("cloud", implied or self.platform) != self.platform

    def table_for(self, model: str | None) -> str | None:
        """The first table that takes rows of this model, if any does."""
        return first_match(self.tables, model) if self.overrides else OWN_KEYS

    def serving(self, model: str | None) -> "Route | None":
        """The address at which this route reaches a row's model, if it has one."""
        table = self.table_for(model)
        return None if table is None else self.tables[table]

    @property
    def first(self) -> "Route":
        """The route's own address, or else its first table's."""
        return self.tables.get(OWN_KEYS) or next(iter(self.tables.values()))

    def maps(self, model: str | None) -> bool:
        """Whether the config names this model, or an address for it, on this route."""
        own, table = self.serving(model), self.table_for(model)
        has_own_address = table != "*" and not self.overrides.get(table or "", {}).keys().isdisjoint(("api", *_ADDRESS))
        return bool(own and (own.model or model in own.models or has_own_address))

    def identity(self) -> "Route":
        """The route without its keys and prices, which may change while a run is unfinished."""
        changeable = (*_CREDENTIALS, "prices")
        tables = {
            f"{place} {pattern}": {key: value for key, value in keys.items() if key not in changeable}
            for place, (pattern, keys) in enumerate(self.overrides.items())
        }
        return replace(self, key_env=None, key_header=None, sign_in=False, prices={}, overrides=tables)

    def model_for(self, requested: str | None) -> str | None:
        """The model to ask this route for."""
        own = self.serving(requested) or self
        return own.model or own.models.get(requested or "", requested)

    @property
    def platform(self) -> Cloud | None:
        """The cloud that is named, or that the API implies."""
        return self.cloud or cloud_of(self.api)

    @property
    def sending(self) -> Sending:
        """What it takes to call this address."""
        return sending_at(self.cloud, self.api)

    @property
    def takes_thinking_in(self) -> str:
        """The field in which a translated request asks this route for thinking."""
        return self.thinking_field or usual_thinking_field(self.host)

    @property
    def _root(self) -> str:
        return self.base_url or ("" if self.call else f"https://{cloud_host(self.platform, self.region)}")

    def url_for(self, model: str | None, stream: bool = False) -> str:
        """The endpoint for a model as it is sent. It may hold secrets: show `public_url`."""
        name = (model or "").removeprefix("models/")
        return self._url(quote(name, self.sending.plain_in_url) if model else "{model}", stream)

    def _url(self, model: str, stream: bool) -> str:
        sending, parts = self.sending, urlsplit(self._root)
        endpoint = (
            (self.api_version and sending.dated_endpoint) or (stream and sending.stream_endpoint) or sending.endpoint
        )
        root, version = parts.path.rstrip("/"), self.api_version or sending.version
        if endpoint.startswith("/{version}") and (given := _ENDS_IN_VERSION.search(root)):
            root, version = root[: given.start()], self.api_version or given[1]
        elif self.cloud == "azure":  # its SDKs differ in how much of the path they take as the base
            root = re.sub(r"/(openai(/v1)?|anthropic)$", "", root)
        if not self.project:
            endpoint = endpoint.replace("/projects/{project}/locations/{region}", "")
        named = {"model": model, "version": version, "project": self.project, "region": self.region or "global"}
        path, _, query = endpoint.format(**named).partition("?")
        return parts._replace(path=root + path, query="&".join(filter(None, [parts.query, query]))).geturl()

    @property
    def url(self) -> str:
        """The endpoint of an unstreamed call."""
        return self.url_for(None)

    @cached_property
    def host(self) -> str:
        """The host and port, or the function, that answers."""
        return "sandbox" if self.simulated else self.call or urlsplit(self._root).netloc.rpartition("@")[2]

    @cached_property
    def hostname(self) -> str | None:
        """The host without its port; None for a function."""
        return urlsplit(self._root).hostname

    @property
    def billing_host(self) -> str | None:
        """The host whose prices apply. A cloud's private endpoint has those of its region."""
        return cloud_host(self.platform, self.region) or self.hostname

    @property
    def public_url(self) -> str:
        """The endpoint without user, password, query, or path segments that look like tokens."""
        if self.call or self.simulated:
            return self.host
        parts = urlsplit(self.url)
        path = "/".join("***" if _TOKEN_IN_PATH.fullmatch(piece) else piece for piece in parts.path.split("/"))
        return f"{parts.scheme}://{self.host}{path}"


def first_match(tables: Iterable[str], model: str | None) -> str | None:
    """The first of a route's tables whose pattern a model matches."""
    name = (model or "").lower().removeprefix("models/")
    return next(
        (one for one in tables if one == OWN_KEYS or fnmatchcase(name, one.lower().removeprefix("models/"))), None
    )


def table_name(route: str, table: str) -> str:
    """A route's table as its heading in the config."""
    return f'[routes.{route}.for."{table}"]' if table else f"[routes.{route}]"


def _check_url(base_url: str, endpoint: str) -> None:
    try:
        parts = urlsplit(base_url)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and " " not in base_url
    except ValueError:
        valid = False
    if not valid:
        raise ValueError("`base_url` must look like https://host or http://host:port/path")
    for ending in (endpoint, *(["/v1"] if endpoint.startswith("/v1/") else [])):
        if parts.path.rstrip("/").endswith(ending):
            raise ValueError(f"take `{ending}` off the end of `base_url`: capkit adds `{endpoint}`, as the SDK does")
