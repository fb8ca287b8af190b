"""The [probe] section."""

from capkit.config.section import Section


class Probe(Section, frozen=True):
    """How to probe."""

    upstream_port: int | None = None
