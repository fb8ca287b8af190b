"""What gateways say about a call in their own headers. Header names are in lower case."""

import re
from collections.abc import Mapping

_MODEL_HEADERS = ("x-litellm-model-name", "openai-model", "x-model", "x-served-model", "helicone-model")
_FALLBACK_HEADERS = ("x-litellm-attempted-fallbacks", "helicone-fallback-index", "cf-aig-step")
_RETRY_HEADERS = ("x-litellm-attempted-retries", "x-portkey-retry-attempt-count")
_REASONING_HOSTS = (".openrouter.ai", ".ai-gateway.vercel.sh", ".snowflakecomputing.com")
_CACHE_STATUS = re.compile(r"(^|-)cache(-status)?$")
_NO_SUCH_MODEL = re.compile(r"(?i)(invalid|unknown|no such|not a valid) model|model[ _]not[ _]found")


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
