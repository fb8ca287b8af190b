"""A simulated prompt cache: which calls could have read what earlier ones wrote."""

from collections.abc import Hashable, Sequence


class PrefixCache:
    """One cache of nested prefixes, as calls visit it in order of time."""

    def __init__(self, refresh: bool = True) -> None:
        self.refresh = refresh
        self.entries: dict[Hashable, tuple[float, float, float]] = {}  # readable from, last used, lifetime

    def visit(
        self, now: float, keys: Sequence[Hashable], ttls: Sequence[float], delay: float = 0
    ) -> tuple[int, int, float]:
        """Read the longest live prefix and write the rest.

        `keys` name a prompt's prefixes, shortest first; those whose lifetime in `ttls` is zero are looked up but not
        stored. A write is readable after `delay`. Returns how many of the keys were read, how many had ever been
        written, and for how long the entry that was read had been idle.
        """
        entries = self.entries
        live = known = 0
        idle, broken = 0.0, False
        for depth, key in enumerate(keys, 1):
            if entry := entries.get(key):
                known = depth if entry[0] <= now else known
                if not broken and entry[0] <= now < entry[1] + entry[2]:
                    live, idle = depth, now - entry[1]
                    continue
            broken = broken or bool(ttls[depth - 1])
        for depth, (key, ttl) in enumerate(zip(keys, ttls, strict=True), 1):
            if depth > live and ttl:
                entry = entries.get(key)
                pending = entry and now < entry[1] + entry[2]
                entries[key] = (min(entry[0], now + delay) if entry and pending else now + delay, now, ttl)
            elif self.refresh and (depth == live or (ttl and depth < live)):
                entries[key] = (entries[key][0], now, entries[key][2])
        return live, known, idle
