"""HTTP for both stand-ins: refusals, and a server on a thread of its own."""

import asyncio
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager
from typing import Any

from aiohttp import web

from capkit.errors import CapkitError

Json = dict[str, Any]

# What reading a body of the wrong shape raises. A provider answers all of them with a 400.
MALFORMED = (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError)

_TYPES = {
    400: "invalid_request_error",
    404: "not_found_error",
    429: "rate_limit_error",
    529: "overloaded_error",
}


class Refused(Exception):
    """A request that the stand-in answers with an HTTP error."""

    def __init__(self, message: str, status: int = 400) -> None:
        super().__init__(message)
        self.status = status

    @property
    def error(self) -> Json:
        """The Messages error object."""
        return {"type": _TYPES.get(self.status, "api_error"), "message": str(self)}


def error_body(api: str, error: Json) -> Json:
    """A Messages error object in its own envelope or in OpenAI's."""
    if api == "messages":
        return {"type": "error", "error": error}
    return {"error": {**error, "param": None, "code": error.get("type")}}


Handler = Callable[[web.BaseRequest], Awaitable[web.StreamResponse]]

MAX_BODY_BYTES = 64 << 20  # twice what the Messages API takes


async def open_stream(request: web.BaseRequest, headers: dict[str, str], content_type: str) -> web.StreamResponse:
    """Begin an answer that is written piece by piece."""
    response = web.StreamResponse(headers={**headers, "content-type": content_type})
    await response.prepare(request)
    return response


async def hang_up(request: web.BaseRequest) -> None:
    """Drop the connection in mid-answer, once the client has had time to read what was sent."""
    await asyncio.sleep(0.03)
    if request.transport:
        request.transport.close()


@asynccontextmanager
async def listening(handler: Handler, host: str, port: int) -> AsyncIterator[str]:
    """Serve on the running loop and give the root URL."""

    async def handle(request: web.Request) -> web.StreamResponse:
        try:
            return await handler(request)
        except ConnectionError:  # the client left; nobody reads this answer
            return web.Response(status=499)

    app = web.Application(client_max_size=MAX_BODY_BYTES)
    app.router.add_route("*", "/{path:.*}", handle)
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.1, handler_cancellation=True)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, host, port, backlog=1024).start()
        except (OSError, OverflowError) as error:
            raise CapkitError(f"Cannot listen on {host}, port {port}: {error}. Choose a free port.") from None
        yield f"http://{f'[{host}]' if ':' in host else host}:{runner.addresses[0][1]}"
    finally:
        await runner.cleanup()


@contextmanager
def in_background(server: AbstractAsyncContextManager[str]) -> Iterator[str]:
    """Keep a server open on its own thread, so that it also works beside a notebook's running loop."""
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, name="capkit-sandbox", daemon=True)
    thread.start()
    try:
        url = asyncio.run_coroutine_threadsafe(server.__aenter__(), loop).result()
        try:
            yield url
        finally:
            asyncio.run_coroutine_threadsafe(server.__aexit__(None, None, None), loop).result()
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()
