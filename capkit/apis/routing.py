"""The retries that a gateway's response headers disclose."""

from collections.abc import Mapping

_RETRY_HEADERS = ("x-litellm-attempted-retries", "x-portkey-retry-attempt-count")


def gateway_retries(headers: Mapping[str, str]) -> int:
    """How often a gateway says that it tried its upstream again. Header names are in lower case."""
    counts = [headers.get(name, "") for name in _RETRY_HEADERS]
    return sum(int(count) for count in counts if count.isdecimal() and len(count) < 6)
