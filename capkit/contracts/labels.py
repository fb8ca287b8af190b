"""The models of a run, under names that are safe to share. A digest in place of a name still shows a change."""

from collections.abc import Iterable

from capkit.apis.models import family_of, known_model, listed_family, model_name, same_model
from capkit.contracts.compare import SEVERAL
from capkit.contracts.contract import Contract
from capkit.logs.names import digest, shown_model


def model_fields(contract: Contract, requested: set[str], resolved: set[str]) -> dict[str, str | None]:
    """A record's `requested_model`, `resolved_model` and `provider_family`."""
    shown = {
        name for name in requested if name == contract.requested_model or not shown_model(name).startswith("model-")
    }

    def label(name: str) -> str:
        if name in shown:
            return name
        if any(same_model(name, asked) for asked in shown):
            return model_name(name)
        return known_model(name) or digest(listed_family(name) or "unlisted", name, digits=8)

    def family(name: str) -> str:
        named = family_of(name) == family_of(contract.resolved_model_family or "")
        return family_of(name if named else label(name))

    return {
        "requested_model": _joined(map(label, requested)),
        "resolved_model": _joined(map(label, resolved)),
        "provider_family": _joined(map(family, resolved)),
    }


def _joined(names: Iterable[str]) -> str | None:
    return SEVERAL.join(sorted(set(names))) or None
