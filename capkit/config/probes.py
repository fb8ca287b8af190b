"""The [probe] section."""

from typing import Annotated

from msgspec import Meta

from capkit.config.section import Section


class Probe(Section, frozen=True):
    """What to probe, and how."""

    upstream_port: Annotated[int, Meta(ge=1, le=65535)] | None = None  # set: the wire test, in place of live probes
    upstream_host: str = "127.0.0.1"
    models: tuple[str, ...] = ()  # by the baseline's names; empty: the sample's commonest, or the baseline's own
    capabilities: tuple[str, ...] = ()  # empty: all
    wait_for_expiry: bool = False  # live: idle six minutes to see whether a one-hour entry survives
    live: bool = False  # with no routes: rehearse the live probes on the sandbox

    def __post_init__(self) -> None:
        if self.live and self.upstream_port:
            raise ValueError("give either `upstream_port`, for the wire test, or `live`")
        if not self.upstream_host.strip():
            raise ValueError("`upstream_host` must be an address, such as 127.0.0.1")
