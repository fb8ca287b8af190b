"""Turn probes into rows for the sender."""

from collections.abc import Callable, Iterable, Iterator
from itertools import product
from typing import NamedTuple

from capkit.apis.compose import spelt_for
from capkit.apis.edits import route_tag, with_model, with_tag
from capkit.apis.models import model_facts
from capkit.apis.values import Body
from capkit.calls import Row
from capkit.config import Config
from capkit.probes.records import Extras, Probe, Seen

LARGEST_MINIMUM_TOKENS = 4096  # the longest prefix that any documented cache demands


class Trial(NamedTuple):
    """One probe for one model, streamed or not."""

    capability: str
    model: str  # by the baseline's name
    stream: bool

    def row_id(self, step: int) -> str:
        """The id of one step's row."""
        return f"{self.capability}/{'streamed' if self.stream else 'plain'}/{step}/{self.model}"

    @staticmethod
    def of(row: Row) -> "Trial":
        """The trial that a row belongs to."""
        capability, stream, _, model = row.id.split("/", 3)
        return Trial(capability, model, stream == "streamed")

    def tag(self, nonce: str, route: str) -> str:
        """Starts each prompt, so that no trial finds another's entry in a prompt cache or a response cache."""
        return route_tag(nonce, f"{route}/{self.row_id(0)}")


SeenBy = dict[tuple[Trial, str], list[Seen]]  # the steps of each trial on each route


def trials(probes: Iterable[Probe], models: Iterable[str]) -> Iterator[tuple[Probe, Trial]]:
    """Every way in which the probes are sent."""
    for model, probe in product(models, probes):
        yield from ((probe, Trial(probe.capability, model, stream)) for stream in probe.streams)


def first_rows(probes: Iterable[Probe], models: Iterable[str], config: Config, nonce: str) -> list[Row]:
    """The opening steps."""
    rows = []
    for probe, trial in trials(probes, models):
        rows += _rows(probe, trial, _spelt(probe.steps, probe, trial, config, nonce), config, 0)
    return rows


def later_rows(probes: Iterable[Probe], models: Iterable[str], config: Config, nonce: str, seen: SeenBy) -> list[Row]:
    """The steps that follow a wait, or are made from each route's own answers."""
    rows = []
    for probe, trial in trials(probes, models):
        earlier = {name: seen[trial, name] for name in config.routes if (trial, name) in seen}
        bodies = _spelt(probe.later, probe, trial, config, nonce) if probe.later else {}
        bodies |= {name: probe.then(steps) for name, steps in earlier.items() if probe.then}
        rows += _rows(probe, trial, bodies, config, max(map(len, earlier.values()), default=0))
    return rows


def _spelt(
    make: Callable[[int], list[Body]], probe: Probe, trial: Trial, config: Config, nonce: str
) -> dict[str, list[Body]]:
    """Steps, tagged and written in the API of each route that can ask for the capability."""
    real_model = next(iter(config.routes.values())).model_for(trial.model) or trial.model
    steps = make(_cached_from_tokens(real_model, config))
    bodies = {}
    for name, route in config.routes.items():
        tagged = [with_tag("messages", step, trial.tag(nonce, name)) for step in steps]
        spelt = [spelt_for(route.api, real_model, step, trial.stream, route.takes_thinking_in) for step in tagged]
        if any(probe.asks(Extras.of(route).read(route.api, body, probe.headers)) for body in spelt):
            bodies[name] = spelt
    return bodies


def _cached_from_tokens(model: str, config: Config) -> int:
    if config.traffic and config.traffic.min_cache_tokens:
        return config.traffic.min_cache_tokens
    facts = model_facts(model)
    return facts.min_tokens if facts.caches else LARGEST_MINIMUM_TOKENS


def _rows(probe: Probe, trial: Trial, bodies: dict[str, list[Body]], config: Config, first_step: int) -> list[Row]:
    """One row a step. They form a conversation, which the sender keeps in order."""
    rows = []
    for step in range(max(map(len, bodies.values()), default=0)):
        requests = {name: with_model(steps[step], trial.model) for name, steps in bodies.items() if step < len(steps)}
        leader = next(iter(requests))
        row = Row(
            id=trial.row_id(first_step + step),
            api=config.routes[leader].api,
            request=requests[leader],
            workload=probe.capability,
            conversation=trial.row_id(0),
            headers=probe.headers,
            requests=requests,
            only_routes=tuple(requests),
        )
        rows.append(row)
    return rows
