"""The [sandbox] section."""

from capkit.config.section import Section


class Sandbox(Section, frozen=True):
    """The stand-in that answers when no routes are configured."""

    faults: tuple[str, ...] | None = None
