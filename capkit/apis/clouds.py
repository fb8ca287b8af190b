"""Where a call goes: the clouds' own addresses for each API, and which models a provider's host serves."""

import re
from functools import cache, lru_cache
from typing import Any, NamedTuple

from msgspec.structs import replace

from capkit.apis import APIS, LIVE_APIS
from capkit.apis.api import Cloud, Sending
from capkit.apis.models import family_of, known_model, listed_family
from capkit.apis.values import Body

_BEARER = ("authorization",)
_VERTEX_MODELS = "/{version}/projects/{project}/locations/{region}/publishers"
_JSON = {"accept": "application/json"}
# The fields of an API's `Sending` that each cloud overrides.
CLOUD_OVERRIDES: dict[tuple[Cloud, str], dict[str, Any]] = {
    ("bedrock", "converse"): {},
    ("bedrock", "messages"): {
        "endpoint": "/model/{model}/invoke",
        "stream_endpoint": "/model/{model}/invoke-with-response-stream",
        "in_url": ("model", "stream"),
        "plain_in_url": ":;",
        "headers": _JSON,
        "key_headers": _BEARER,
        "body_version": "bedrock-2023-05-31",
        "betas_in_body": True,
        "streams_frames": True,
    },
    ("bedrock", "chat"): {"endpoint": "/openai/v1/chat/completions", "headers": _JSON},
    ("bedrock", "responses"): {"endpoint": "/openai/v1/responses", "headers": _JSON},
    ("vertex", "messages"): {
        "endpoint": _VERTEX_MODELS + "/anthropic/models/{model}:rawPredict",
        "stream_endpoint": _VERTEX_MODELS + "/anthropic/models/{model}:streamRawPredict",
        "version": "v1",
        "in_url": ("model",),
        "plain_in_url": ":@",
        "headers": _JSON,
        "key_headers": _BEARER,
        "body_version": "vertex-2023-10-16",
    },
    ("vertex", "gemini"): {
        "endpoint": _VERTEX_MODELS + "/google/models/{model}:generateContent",
        "stream_endpoint": _VERTEX_MODELS + "/google/models/{model}:streamGenerateContent?alt=sse",
        "version": "v1beta1",
    },
    ("azure", "messages"): {
        "endpoint": "/anthropic/v1/messages",
        "headers": LIVE_APIS["messages"].headers | _JSON,
        "key_headers": ("x-api-key", "api-key"),
    },
    ("azure", "chat"): {
        "endpoint": "/openai/v1/chat/completions",
        "dated_endpoint": "/openai/deployments/{model}/chat/completions?api-version={version}",
        "headers": _JSON,
        "key_headers": ("api-key",),
    },
    ("azure", "responses"): {
        "endpoint": "/openai/v1/responses",
        "dated_endpoint": "/openai/responses?api-version={version}",
        "headers": _JSON,
        "key_headers": ("api-key",),
    },
}

BEDROCK = "Bedrock"  # stands for the family of any model under one of Bedrock's ids
_BEDROCK_ID = re.compile(r"arn:aws|([a-z-]+\.)?[a-z][a-z\d]+\.[a-z][\w.]*-[\w.:-]+$")
_OPENAIS, _GOOGLES = ("chat", "responses"), ("Gemini", "Gemma")


class Provider(NamedTuple):
    """A host that runs models itself, at prices of its own."""

    host: str  # a pattern
    families: tuple[str, ...] | None  # that it serves under their own names; None: those of each API's maker
    apis: tuple[str, ...]
    variable: str | None = None  # from which its SDKs take their base URL
    key_start: str | None = None  # a pattern that only its keys match
    is_regional: bool = False  # some models cost more there. Bedrock says so in the model's id


_COMMON, _AT_VERTEX = ("messages", *_OPENAIS), ("gemini", "messages", *_OPENAIS)
_OPENAI_KEY = "sk-(proj|svcacct|admin)-"
PROVIDERS = (
    Provider(r"api\.anthropic\.com", ("Claude",), ("messages", "chat"), "ANTHROPIC_BASE_URL", "sk-ant-"),
    Provider(r"api\.openai\.com", ("GPT",), _OPENAIS, "OPENAI_BASE_URL", _OPENAI_KEY),
    Provider(r"\w+\.api\.openai\.com", ("GPT",), _OPENAIS, "OPENAI_BASE_URL", _OPENAI_KEY, is_regional=True),
    Provider(r"generativelanguage\.googleapis\.com", _GOOGLES, ("gemini", "chat"), "GOOGLE_GEMINI_BASE_URL"),
    Provider(r"aiplatform\.googleapis\.com", None, _AT_VERTEX, "GOOGLE_VERTEX_BASE_URL"),
    Provider(
        r"([\w-]+-aiplatform|aiplatform\.\w+\.rep)\.googleapis\.com",
        None,
        _AT_VERTEX,
        "GOOGLE_VERTEX_BASE_URL",
        is_regional=True,
    ),
    Provider(r"bedrock-.*\.(amazonaws\.com|api\.aws)", (BEDROCK,), ("converse", *_COMMON)),
    Provider(r".*\.(openai|services\.ai|cognitiveservices)\.azure\.com", None, _COMMON, "AZURE_OPENAI_ENDPOINT"),
    Provider(r"api\.deepseek\.com", ("DeepSeek",), _COMMON),
    Provider(r"api\.x\.ai", ("Grok",), _COMMON),
    Provider(r"(api|codestral)\.mistral\.ai", ("Mistral", "Pixtral"), _OPENAIS),
    Provider(r"api\.moonshot\.(ai|cn)", ("Kimi",), _COMMON),
    Provider(r"api\.z\.ai", ("GLM",), _COMMON),
    Provider(r"api\.minimax\.io", ("MiniMax",), _COMMON),
    Provider(r"api\.groq\.com", None, _OPENAIS, key_start="gsk_"),
    Provider(r"api\.(cohere\.(com|ai)|together\.(xyz|ai)|fireworks\.ai|cerebras\.ai|perplexity\.ai)", None, _COMMON),
    Provider(r"dashscope[\w-]*\.aliyuncs\.com|.+\.api\.aws", None, _COMMON),
)
_MAKERS = {"messages": ("Claude",), "gemini": _GOOGLES, "converse": (BEDROCK,)}  # of the APIs that few others imitate


@cache
def sending_at(cloud: Cloud | None, api: str) -> Sending:
    """What it takes to call an API at a cloud, or at its maker and the gateways that imitate it."""
    return replace(LIVE_APIS[api], **CLOUD_OVERRIDES[cloud, api]) if cloud else LIVE_APIS[api]


def cloud_of(api: Any) -> Cloud | None:
    """The one cloud that serves an API, if there is only one. A config may give any value as its `api`."""
    return next((sending.only_at for name, sending in LIVE_APIS.items() if name == api), None)


def cloud_host(cloud: Cloud | None, region: str | None) -> str | None:
    """A cloud's public host for a region. Azure has one for each resource."""
    if cloud == "vertex":
        if region in ("us", "eu"):
            return f"aiplatform.{region}.rep.googleapis.com"
        return "aiplatform.googleapis.com" if region in (None, "global") else f"{region}-aiplatform.googleapis.com"
    if cloud == "bedrock" and region:
        return f"bedrock-runtime.{region}.amazonaws.com"
    return None


@lru_cache(maxsize=256)
def provider_at(host: str | None) -> Provider | None:
    """The provider whose host this is, if it is a known one."""
    return next((one for one in PROVIDERS if re.fullmatch(one.host, host or "")), None)


def is_bedrock_id(model: str | None) -> bool:
    """Whether a model is named as only Bedrock names them."""
    return bool(model and _BEDROCK_ID.match(model))


@lru_cache(maxsize=1024)
def is_foreign(model: str | None, row_api: str, api: str, host: str | None, cloud: Cloud | None) -> bool:
    """Whether a row is known to be another vendor's than that of the provider at an address. A function has no host."""
    if is_bedrock_id(model) and not host:
        return False
    name = model or ""
    family = (
        BEDROCK if is_bedrock_id(model) else listed_family(name) or (family_of(name) if known_model(name) else None)
    )
    if family is None and row_api != api and row_api in ("gemini", "converse"):
        family = _MAKERS[row_api][0]
    provider = provider_at(host)
    served = (BEDROCK,) if cloud == "bedrock" else provider and provider.families
    served = served or _MAKERS.get(api, ("GPT",) if cloud == "azure" or (host or "").endswith(".azure.com") else None)
    return bool(family and served and family not in served)


def enveloped(api: str, sending: Sending, body: Body, recorded: dict[str, str]) -> tuple[Body, dict[str, str]]:
    """A body and its recorded headers as this address takes them. `requests.standalone` is the inverse."""
    if not sending.in_url:
        return body, recorded
    bare = {key: value for key, value in body.items() if key not in (*sending.in_url, APIS[api].model_key)}
    if not sending.body_version:  # such an API has no use for Anthropic's or OpenAI's headers
        return bare, {}
    headers = dict(recorded)
    version = headers.pop("anthropic-version", None)
    is_oldest = version in (None, LIVE_APIS[api].headers["anthropic-version"])
    bare.setdefault("anthropic_version", sending.body_version if is_oldest else version)
    if sending.betas_in_body and (flags := headers.pop("anthropic-beta", None)):
        bare.setdefault("anthropic_beta", [flag.strip() for flag in flags.split(",")])
    return bare, headers
