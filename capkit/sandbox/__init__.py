"""Stand-ins on loopback: a simulated provider, and a gateway with switchable faults in front of it."""

import glob
import time
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager
from typing import NamedTuple

from msgspec.structs import replace

from capkit.config import Route
from capkit.config.sections import Sandbox, check_faults
from capkit.errors import CapkitError
from capkit.sandbox.endpoints import OPENAI_APIS
from capkit.sandbox.gateway import gateway
from capkit.sandbox.provider import Exchange, Provider
from capkit.sandbox.serving import in_background, listening

__all__ = ["Exchange", "Gateway", "Provider", "serve_gateway", "serve_provider", "simulated_route", "stand_in"]

LOOPBACK = "127.0.0.1"


class Gateway(NamedTuple):
    """A running gateway."""

    url: str


@contextmanager
def serve_provider(
    port: int = 0,
    host: str = LOOPBACK,
    record: bool | Callable[[Exchange], None] = False,
    clock: Callable[[], float] = time.monotonic,
    pace: float = 1.0,
) -> Iterator[Provider]:
    """Serve the provider. A function given as `record` gets each exchange before its answer is sent."""
    provider = Provider(record, clock, pace)
    with in_background(listening(provider.handle, host, port)) as provider.url:
        yield provider


@contextmanager
def serve_gateway(upstream_url: str, faults: Iterable[str] = ()) -> Iterator[Gateway]:
    """Serve the gateway in front of the Messages API at `upstream_url`, with those switches on."""
    on = frozenset(faults)
    try:
        check_faults(on)
    except ValueError as error:
        raise CapkitError(f"The sandbox was given an {error}") from None
    with in_background(gateway(upstream_url, on, LOOPBACK, 0, "messages")) as url:
        yield Gateway(url)


def simulated_route(root_url: str, api: str) -> Route:
    """The route to a stand-in's root URL."""
    return Route(api=api, base_url=f"{root_url}/v1" if api in OPENAI_APIS else root_url, simulated=True)


@contextmanager
def stand_in(
    settings: Sandbox, sample_api: str = "messages", apis: Mapping[str, str] | None = None
) -> Iterator[dict[str, Route]]:
    """The routes `direct` and `gateway`. Both reach one provider, and so share its cache as real routes do.

    `apis` names the models whose rows are in another API than most of the sample.
    """
    direct_api, _ = settings.apis_for(sample_api)
    provider = Provider(False, time.monotonic, settings.pace)

    @asynccontextmanager
    async def both() -> AsyncIterator[str]:  # on one thread: a third would only compete for the interpreter
        async with (
            listening(provider.handle, LOOPBACK, 0) as provider.url,
            gateway(provider.url, frozenset(settings.faults), LOOPBACK, 0, direct_api) as url,
        ):
            yield url

    def route(url: str, side: int) -> Route:
        own = {
            glob.escape(model): simulated_route(url, settings.apis_for(api)[side])
            for model, api in (apis or {}).items()
        }
        tables = {pattern: {"api": one.api, "base_url": one.base_url} for pattern, one in own.items()}
        return replace(simulated_route(url, settings.apis_for(sample_api)[side]), overrides=tables)

    with in_background(both()) as url:
        yield {"direct": route(provider.url, 0), "gateway": route(url, 1)}
