"""Choose the form in which a client gets its answer."""

from collections.abc import Callable, Iterable

from capkit.sandbox.chat import ChatStream, chat_body
from capkit.sandbox.errors import Json
from capkit.sandbox.responses import ResponsesStream, responses_body


def body_for(api: str, message: Json, request: Json, native: bool) -> Json:
    """A Messages answer in the client's API. `native` is the provider's own form, with no gateway extensions."""
    if api == "messages":
        return message
    return chat_body(message, native) if api == "chat" else responses_body(message, request, native)


def stream_for(api: str, request: Json, native: bool) -> Callable[[Json], Iterable[Json | str]]:
    """A function from each Messages event, in order, to the client's events."""
    if api == "messages":
        return lambda event: [event]
    return (ChatStream if api == "chat" else ResponsesStream)(request, native).feed
