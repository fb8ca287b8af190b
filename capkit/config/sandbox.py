"""The [sandbox] section, and the names of the stand-in gateway's switches."""

from collections.abc import Iterable
from typing import Annotated, get_args

from msgspec import Meta

from capkit.config.routes import Api
from capkit.config.section import Section
from capkit.errors import suggest

# Each kind of fault, and the switch for a harmless behaviour that resembles it. None where the look-alike is
# something that the client or the model does.
LOOK_ALIKES: dict[str, str | None] = {
    "marker-stripped": None,
    "marker-partial": None,
    "marker-moved": "marker-added",
    "ttl-downgraded": "default-ttl-spelt-out",
    "affinity-lost": "own-account",
    "prefix-volatile": "metadata-added",
    "prefix-reordered": "envelope-reordered",
    "system-hoisted": "system-converted",
    "cache-usage-hidden": "cache-usage-renamed",
    "usage-double-counted": "usage-exclusive",
    "usage-undercounted": "usage-exclusive",
    "stream-usage-lost": "stream-usage-late",
    "cost-mispriced": "cost-reported",
    "signature-dropped": "signature-wrapped",
    "reasoning-not-replayed": None,
    "reasoning-setting-lost": None,
    "schema-altered": "schema-tidied",
    "strict-dropped": "defaults-omitted",
    "param-dropped": "defaults-omitted",
    "default-injected": None,
    "beta-dropped": "beta-in-body",
    "content-dropped": None,
    "prompt-injected": "template-tokens",
    "citations-dropped": "citations-annotated",
    "stop-reason-collapsed": "stop-reason-renamed",
    "tool-calls-merged": "tool-ids-rewritten",
    "stream-failure-masked": "sentinel-omitted",
    "stream-buffered": "latency-added",
    "model-substituted": "model-resolved",
    "response-cached": None,
}
# Faults that are variants of those kinds, or fall under none of them.
_OTHER_FAULTS = (
    "unknown-fields-dropped",
    "thinking-retyped",
    "system-merged",
    "ttl-downgraded-on-messages",
    "cache-split-hidden",
)
SWITCHES = (*LOOK_ALIKES, *_OTHER_FAULTS, *filter(None, LOOK_ALIKES.values()))
DEMO_FAULTS = ("marker-stripped", "signature-dropped", "stop-reason-collapsed")


def check_faults(names: Iterable[str]) -> None:
    """Refuse a name that switches nothing."""
    for name in names:
        if name not in SWITCHES:
            raise ValueError(f"unknown fault `{name}`. {suggest(name, set(SWITCHES))}")


class Sandbox(Section, frozen=True):
    """The stand-in that answers when no routes are configured."""

    faults: tuple[str, ...] = DEMO_FAULTS
    api: Api | None = None  # the gateway's; by default the direct route's
    direct_api: Api | None = None  # by default the sample's
    pace: Annotated[float, Meta(ge=0, le=1000)] = 1.0  # scales every simulated delay

    def __post_init__(self) -> None:
        check_faults(self.faults)

    def apis_for(self, sample_api: str | None) -> tuple[Api, Api]:
        """The APIs of the direct route and of the gateway."""
        direct = self.direct_api or next((api for api in get_args(Api) if api == sample_api), "messages")
        return direct, self.api or direct
