"""What every section of capkit.toml has in common."""

from msgspec import Struct


class Section(Struct, frozen=True, forbid_unknown_fields=True):
    """Read-only settings in which a misspelt key is an error. `__post_init__` may raise ValueError with a remedy."""
