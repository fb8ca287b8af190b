"""Turn a bare question into a request."""

from capkit.apis.requests import Body
from capkit.apis.values import words

_SETTINGS = words(
    "model system max_tokens max_completion_tokens temperature top_p seed stop stop_sequences stream "
    "tools tool_choice thinking reasoning_effort response_format output_config"
)
_OUTPUT_LIMIT = 1024


def is_responses_body(fields: Body) -> bool:
    """Whether fields with a text `input` are a Responses request, rather than a question and its settings."""
    return fields.keys() >= {"model", "input"} and not fields.keys() & {"system", "max_tokens"}


def prompt_request(prompt: str, fields: Body) -> Body:
    """A request that asks one question, with those of `fields` that are settings."""
    settings = {key: value for key, value in fields.items() if key in _SETTINGS}
    required = {"max_tokens": _OUTPUT_LIMIT} if "system" in settings else {}  # only Messages has `system`
    return required | settings | {"messages": [{"role": "user", "content": prompt}]}
