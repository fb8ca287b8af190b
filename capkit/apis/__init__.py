"""The wire APIs. Each has a module that fills in an `Api`, and a line in this table.

Fields that gateways carry from one API to another are read for all APIs together, in requests.py, prompt.py and
usage.py. docs/contributing.md lists the files that a new API needs.
"""

import re
from typing import Any

from capkit.apis import chat, converse, gemini, messages, responses

# A body with the signs of two APIs is taken for the first: gateways leave a provider's own fields in their answers.
APIS = {api.name: api for api in (chat.API, gemini.API, responses.API, converse.API, messages.API)}
LIVE_APIS = {name: api.sending for name, api in APIS.items()}


def response_api(body: Any) -> str | None:
    """Name the API whose shape a response body has."""
    if isinstance(body, dict):
        for api in APIS.values():
            if api.is_answer(body):
                return api.name
    return None


def api_of_url(url: str) -> str | None:
    """The API that a URL or URL path serves, if it is a known one."""
    path = url.partition("?")[0].rstrip("/").lower()
    return next((api.name for api in APIS.values() if re.search(api.url_pattern, path)), None)
