"""The headers that matter on the way to a route and back, and what gateways say of a call in theirs."""

import re
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any

from capkit.apis import LIVE_APIS

MASK = "***"  # in place of a value that may be secret

_CREDENTIAL = re.compile(r"auth|key$|token$|secret|cookie|passw|signature|credential|x-portkey-config")
_RECORDED = re.compile(r"(anthropic|openai)-(version|beta)")
_USEFUL = re.compile(
    r"content-type|age|via|server|retry-after.*|x-should-retry|x-amzn-errortype|.*request-?id|.*generation-id|.*cache.*"
    r"|.*(model|provider|fallback|retr(y|ies)|cost|option-index).*|x-(litellm|portkey|openrouter|sandbox)-.*|cf-aig-.*"
)

_MODEL_HEADERS = ("x-litellm-model-name", "openai-model", "x-model", "x-served-model", "helicone-model")
_FALLBACK_HEADERS = ("x-litellm-attempted-fallbacks", "helicone-fallback-index", "cf-aig-step")
_RETRY_HEADERS = ("x-litellm-attempted-retries", "x-portkey-retry-attempt-count")
_REASONING_HOSTS = (".openrouter.ai", ".ai-gateway.vercel.sh", ".snowflakecomputing.com")
_CACHE_STATUS = re.compile(r"(^|-)cache(-status)?$")
_NO_SUCH_MODEL = re.compile(r"(?i)(invalid|unknown|no such|not a valid) model|model[ _]not[ _]found")


def is_credential(header: str) -> bool:
    """Whether a header's name says that its value is a secret."""
    name = header.lower()
    return bool(_CREDENTIAL.search(name)) and not name.endswith("cache-key")


def is_sendable(header_value: str) -> bool:
    """Whether a text can be a header's value: ASCII, on one line."""
    return header_value.isascii() and header_value.isprintable()


def replayable_headers(headers: Mapping[str, Any]) -> dict[str, str]:
    """The version and beta headers of a recorded request. Any other could carry a credential to a third party."""
    return {
        name.lower(): ",".join(map(str, value)) if isinstance(value, list) else str(value)
        for name, value in headers.items()
        if value and _RECORDED.fullmatch(name.lower())
    }


def useful_headers(headers: Mapping[str, str]) -> dict[str, str]:
    """The response headers that tell of identity, retries, caching or cost, named in lower case."""
    return {name.lower(): value for name, value in headers.items() if _is_useful(name.lower())}


@lru_cache(maxsize=1024)
def _is_useful(name: str) -> bool:
    return bool(_USEFUL.fullmatch(name)) and not is_credential(name) and not name.endswith("api-base")


def default_headers(api: str) -> dict[str, str]:
    """What an API needs when the row recorded nothing."""
    return {"content-type": "application/json"} | LIVE_APIS[api].headers


def key_headers(names: Iterable[str], key: str) -> dict[str, str]:
    """The headers that carry a key."""
    return {name.lower(): f"Bearer {key}" if name.lower() == "authorization" else key for name in names}


def served_model(headers: Mapping[str, str]) -> str | None:
    """Return the model that a gateway says it called, which its body may hide behind an alias."""
    return next((headers[name] for name in _MODEL_HEADERS if headers.get(name)), None) if headers else None


def fell_back(headers: Mapping[str, str]) -> bool:
    """Say whether a gateway admits that its first choice of model did not answer."""
    return any(headers.get(name, "0").strip() not in ("", "0") for name in _FALLBACK_HEADERS) if headers else False


def gateway_retries(headers: Mapping[str, str]) -> int:
    """Return how often a gateway says that it tried its upstream again."""
    counts = [headers.get(name, "") for name in _RETRY_HEADERS]
    return sum(int(count) for count in counts if count.isdecimal() and len(count) < 6)


def usual_thinking_field(host: str) -> str:
    """Return the request field in which the gateway at a host takes Claude's thinking setting."""
    return "reasoning" if f".{host.lower().partition(':')[0]}".endswith(_REASONING_HOSTS) else "thinking"


def is_stored_answer(headers: Mapping[str, str]) -> bool:
    """Say whether a gateway says that the answer came from its response cache."""
    for name, value in headers.items():
        if "cache" not in name or "prompt" in name:
            continue
        if name == "x-litellm-cache-key" or (_CACHE_STATUS.search(name) and re.search(r"(?i)\bhit\b", value)):
            return bool(value)
    return False


def refuses_model(error_text: str) -> bool:
    """Say whether an error says that the gateway has no model of the name that it was sent."""
    return bool(_NO_SUCH_MODEL.search(error_text[:2000]))


def signature_setting(headers: Mapping[str, str]) -> str | None:
    """Return the setting that makes this gateway hand signatures back, where one is known."""
    if any(name.startswith("x-portkey-") for name in headers):
        return "Send the header `x-portkey-strict-open-ai-compliance: false`."
    return None
