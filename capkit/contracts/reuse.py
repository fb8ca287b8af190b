"""How much of each prompt repeats the start of an earlier one: the most that any route could cache."""

from capkit.apis.caching import text_bytes
from capkit.apis.prompt import SEGMENTS, Block, common_start
from capkit.apis.requests import Body
from capkit.apis.segments import settings_digest

_TEXTS_KEPT = 64  # bounds the prompt text held in memory


class Prefixes:
    """The prompt prefixes that a run has sent so far."""

    def __init__(self) -> None:
        self._seen: set[int] = set()
        self._next_text: dict[int, str] = {}

    def add(self, request: Body, blocks: list[Block]) -> tuple[float, float]:
        """Note a prompt. Return the share of it that was sent before, and the share of that kind before a marker."""
        settings = [settings_digest(request, segment) for segment in SEGMENTS]
        salts = {segment: hash(tuple(settings[: at + 1])) for at, segment in enumerate(SEGMENTS)}
        prefix, size, repeated, marked = 0, 0, 0.0, 0
        for block in blocks:
            before, block_bytes = hash((prefix, salts[block.segment])), text_bytes(block)
            prefix = hash((before, block.digest))
            if prefix in self._seen:
                repeated += block_bytes
            else:
                self._seen.add(prefix)
                if (text := block.text) and (share := self._shared_start(before, text)) and repeated == size:
                    repeated += block_bytes * share
            size += block_bytes
            marked = size if block.ttl_s else marked
        return (repeated / size, min(repeated, marked) / size) if size else (0.0, 0.0)

    def _shared_start(self, place: int, text: str) -> float:
        """Automatic caches also match inside a block, so compare with the last text that stood in this place."""
        last = self._next_text.pop(place, "")
        self._next_text[place] = text
        if len(self._next_text) > _TEXTS_KEPT:
            del self._next_text[next(iter(self._next_text))]
        return common_start(text, last) / len(text)
