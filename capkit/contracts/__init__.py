"""Cache contracts: compare a workflow's run with a blessed baseline. Nothing here imports a heavy library."""

from capkit.contracts.baseline import Change, bless
from capkit.contracts.candidate import Source
from capkit.contracts.gate import Check, check
from capkit.contracts.pricing import Pricing

__all__ = ["Change", "Check", "Pricing", "Source", "bless", "check"]
