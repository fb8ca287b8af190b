"""Where each API is served, and the headers that matter on the way there and back."""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

ENDPOINTS = {"messages": "/v1/messages", "chat": "/chat/completions", "responses": "/responses"}

MASK = "***"  # in place of a value that may be secret

_CREDENTIAL = re.compile(r"auth|key$|token$|secret|cookie|passw|signature|credential|x-portkey-config")
_RECORDED = re.compile(r"(anthropic|openai)-(version|beta)")
_USEFUL = re.compile(
    r"content-type|age|via|server|retry-after.*|x-should-retry|.*request-?id|.*generation-id|.*cache.*"
    r"|.*(model|provider|fallback|retr(y|ies)|cost|option-index).*|x-(litellm|portkey|openrouter|sandbox)-.*|cf-aig-.*"
)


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
    # Later versions reject `temperature`, so a body recorded without its version goes under the oldest.
    return {"content-type": "application/json"} | ({"anthropic-version": "2023-06-01"} if api == "messages" else {})


def key_header(api: str, key: str, name: str | None = None) -> dict[str, str]:
    """The header that carries a key."""
    name = (name or ("x-api-key" if api == "messages" else "authorization")).lower()
    return {name: f"Bearer {key}" if name == "authorization" else key}
