"""Replace what is sensitive in a sample's requests with made-up values, without changing which prefixes they share.

Three rules keep the prefixes. The whole sample is read before anything is replaced, and a text's replacement then
depends on that text alone, so equal texts stay equal. No replacement may equal another text or another replacement, so
different texts stay different. Values are replaced in place and keep their length, so texts agree as far as they did.
"""

import random
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import count
from string import ascii_lowercase, hexdigits
from typing import Any

from xxhash import xxh3_64_intdigest

from capkit.apis.free_text import CACHE_KEY_FIELD, HEADER_FIELD, USER_FIELD, edit_request
from capkit.apis.prompt import ATTRIBUTION
from capkit.apis.values import Body
from capkit.logs.patterns import (
    BIRTH_DATE,
    CREDENTIAL,
    EMAIL,
    IP_ADDRESS,
    OWN_PATTERN,
    USER_ID,
    Span,
    kind_of_field,
    private_keys,
    sensitive_spans,
    unescaped_spans,
)

_FIELD_KINDS = {USER_FIELD: USER_ID, CACHE_KEY_FIELD: USER_ID, HEADER_FIELD: CREDENTIAL}
# A shorter value, a plain word or a round number may mean something else in another place.
_DISTINCTIVE = re.compile(r"(?=.*\d|\w+[._]\w+$|.{20})(?!\d{1,2}0+$)\S{6,200}")
_WORD = re.compile("[A-Za-z0-9]+")
_WORDS_ONLY = bytes(byte if chr(byte).isalnum() and byte < 128 else ord(" ") for byte in range(256))
_JSON_SCALAR = re.compile(r'(?<=")[^"\n]+(?="\s*[:,\]}])|(?<![\w."])\d+(?=\s*[,\]}])')
_WITH_BACKSLASH = re.compile(r"\w\\+\w")
_JSON_SYNTAX = re.compile(  # in which letters have a meaning
    r"\\(?<!\\\\)\\*+(?:u[0-9a-fA-F]{4}|[nrtbf])|(?:\b(?:true|false|null)|\d[eE][+-]\d{1,3})(?=\s*[,\]}]|$)"
)

_DOMAIN = "@example.com"
_PIECE_CHARS = 64
_DRAWS_PER_LENGTH = 50
_UNIT = re.compile(rf"{_JSON_SYNTAX.pattern}|[^\W_]")
_PIECE = re.compile(rf"(?s)(?:{_JSON_SYNTAX.pattern}|.){{1,{_PIECE_CHARS}}}")
_RANGES = {  # by number of digits
    BIRTH_DATE: {1: (1, 9), 2: (1, 12), 4: (1940, 2005)},
    IP_ADDRESS: {1: (1, 9), 2: (11, 99), 3: (128, 223)},
}


class Redactor:
    """Call `learn` on every request of a sample, and then `request` on each."""

    def __init__(self, patterns: Sequence[re.Pattern[str]] = ()) -> None:
        self.replaced: Counter[str] = Counter()  # distinct values, by kind
        self._patterns = patterns
        self._stand_ins = _StandIns()
        self._counted: set[str] = set()
        self._known: dict[str, str] = {}  # the kinds of values that go wherever they appear
        self._around: dict[bytes, set[tuple[int, int]]] = defaultdict(set)  # by a word in one: offset and length
        self._originals: dict[int, int] = {}  # by the digest of a text or a replacement: that of the text it stands for
        self._found: dict[int, list[Span]] = {}  # by the digest of a text
        self._found_in_paragraph: dict[int, list[Span]] = {}
        self._repeated: dict[int, list[Span]] = {}  # where known values are, by the digest of a text or paragraph

    def learn(self, body: Body) -> None:
        """Note a request's texts, and the values in it that must go wherever else they appear."""
        edit_request(body, self._note)

    def request(self, body: Body) -> Body:
        """A redacted copy."""
        self.learn(body)
        return edit_request(body, self._edit)

    def _note(self, value: str | int, name: str) -> Any:
        text = str(value)
        digest = _digest(text)
        self._originals.setdefault(digest, digest)
        if (kind := _field_kind(name, text)) and name not in (CACHE_KEY_FIELD, HEADER_FIELD):
            self._remember(text, kind)
        if digest not in self._found:
            spans = _by_paragraph(text, sensitive_spans, self._found_in_paragraph)
            for start, end, kind in spans:
                if kind not in (EMAIL, BIRTH_DATE):  # an address is found anywhere, and a date is a date elsewhere
                    self._remember(text[start:end], kind)
            self._found[digest] = spans + self._across_paragraphs(text)
        return value

    def _remember(self, value: str, kind: str) -> None:
        if value not in self._known and _DISTINCTIVE.fullmatch(value) and (words := list(_WORD.finditer(value))):
            rarest = min(words, key=lambda word: (word[0].isalpha(), -len(word[0])))
            self._known[value] = kind
            self._around[rarest[0].encode()].add((rarest.start(), len(value)))
            self._repeated.clear()

    def _known_spans(self, text: str) -> Iterator[Span]:
        """Takes no longer with a million known values than with one."""
        if self._around.keys().isdisjoint(text.encode(errors="replace").translate(_WORDS_ONLY).split()):
            return
        for word in _WORD.finditer(text):
            for offset, length in self._around.get(word[0].encode(), ()):
                start, end = word.start() - offset, word.start() - offset + length
                kind = self._known.get(text[start:end]) if start >= 0 and end <= len(text) else None
                if kind and not _WORD.search(text[start - 1 : start] + text[end : end + 1]):
                    yield start, end, kind

    def _across_paragraphs(self, text: str) -> list[Span]:
        keys = unescaped_spans(text, private_keys) if "PRIVATE KEY" in text else []
        if not self._patterns:
            return keys
        own = unescaped_spans(text, self._own_spans)
        if "\\" in text:  # a pattern may mean a backslash as it stands, as in a Windows login
            own += [span for span in self._own_spans(text) if _WITH_BACKSLASH.search(text, *span[:2])]
        # A match that starts or ends inside a piece of JSON's syntax takes all of it, which is then kept whole.
        pieces = _JSON_SYNTAX.finditer(text) if own else ()
        inside = {at: piece.span() for piece in pieces for at in range(piece.start() + 1, piece.end())}
        return keys + [(inside.get(start, [start])[0], inside.get(end, [end])[-1], kind) for start, end, kind in own]

    def _own_spans(self, text: str) -> Iterator[Span]:
        """Matches in the text, and in each JSON value alone, where `^` and `$` mean its ends."""
        for offset, part in [(0, text), *((scalar.start(), scalar[0]) for scalar in _JSON_SCALAR.finditer(text))]:
            for pattern in self._patterns:
                for match in pattern.finditer(part):
                    if match[0]:
                        yield offset + match.start(), offset + match.end(), OWN_PATTERN

    def _edit(self, value: str | int, name: str) -> Any:
        text = str(value)
        digest = _digest(text)
        kind = _field_kind(name, text)
        if not (spans := [(0, len(text), kind)] if kind else self._spans(text, digest)):
            return value
        for draw in count():  # a second draw is needed only if a short stand-in turns this text into another
            edited = self._replace(text, spans, draw)
            if isinstance(value, int) and abs(int(edited)) >= 2**63:  # JSON writers stop at 64 bits
                edited = edited[:18]
            if self._originals.setdefault(_digest(edited), digest) == digest:
                return type(value)(edited)

    def _spans(self, text: str, digest: int) -> list[Span]:
        if self._known and digest not in self._repeated:
            self._repeated[digest] = _by_paragraph(text, self._known_spans, self._repeated)
        spans = self._found[digest] + self._repeated.get(digest, [])
        if text.startswith(ATTRIBUTION):  # the provider knows the block by these words
            spans = [(max(start, len(ATTRIBUTION)), end, kind) for start, end, kind in spans if end > len(ATTRIBUTION)]
        return sorted(spans, key=lambda span: (span[0], -span[1]))

    def _replace(self, text: str, spans: list[Span], draw: int) -> str:
        pieces, done = [], 0
        for start, end, kind in spans:
            if end > done:
                value = text[max(start, done) : end]
                pieces += [text[done:start], self._stand_ins.get(value, kind, draw)]
                done = end
                if value not in self._counted:
                    self._counted.add(value)
                    self.replaced[kind] += 1
        return "".join([*pieces, text[done:]])


class _StandIns:
    """One made-up value for each real one, and never the same for two.

    They are drawn in order of appearance, not computed from the value: a hash of a phone number can be reversed.
    """

    def __init__(self) -> None:
        self._random = random.Random(0)
        self._made: dict[tuple[int, str], str] = {}
        self._taken: set[tuple[int, str]] = set()

    def get(self, value: str, kind: str, draw: int) -> str:
        """Long values are made up piece by piece, so that two which start alike still do."""
        made, before = [], draw
        for piece in _PIECE.findall(value):
            if (before, piece) not in self._made:
                self._made[before, piece] = self._unused(piece + "0" * (draw // _DRAWS_PER_LENGTH), kind, before)
            made.append(self._made[before, piece])
            before = xxh3_64_intdigest(piece.encode(), before)
        return "".join(made)

    def _unused(self, value: str, kind: str, before: int) -> str:
        if not any(len(unit) == 1 or "\\u" in unit for unit in _UNIT.findall(value)):
            return value
        for tries in count():
            # A short value has few others of its shape. Once they run out, any letter will do, and then more digits.
            round_ = tries // _DRAWS_PER_LENGTH
            made = self._lookalike(value + "0" * (round_ - 1), True) if round_ else self._of_kind(value, kind)
            if made != value and (before, made) not in self._taken:
                break
        self._taken.add((before, made))
        return made

    def _of_kind(self, value: str, kind: str) -> str:
        if kind in (EMAIL, USER_ID) and "@" in value and len(value) > len(_DOMAIN) + 2 and '"' not in value:
            return self._lookalike("x" * (len(value) - len(_DOMAIN))) + _DOMAIN
        if kind in _RANGES and ":" not in value and "\\" not in value:
            ranges = _RANGES[kind]
            digits = "|".join(rf"\d{{{length}}}" for length in sorted(ranges, reverse=True))
            return re.sub(rf"(?<=^\d{{4}})\d\d|{digits}", lambda old: self._within(old[0], ranges), value)
        return self._lookalike(value)

    def _within(self, number: str, ranges: dict[int, tuple[int, int]]) -> str:
        return str(self._random.randint(*ranges[len(number)])).zfill(len(number))

    def _lookalike(self, value: str, any_letter: bool = False) -> str:
        """Digits for digits and letters for letters. A UUID stays one, JSON parses, and words tokenise as words do."""
        is_hex = len(value) >= 8 and all(char in hexdigits or char in "-:" for char in value)

        def other(unit: re.Match[str]) -> str:
            old, at = unit[0], unit.start()
            if "\\u" in old:
                return f"{old[:-4]}{self._random.randint(0xE0, 0xF6):04x}"
            if len(old) > 1:
                return old
            if old.isdigit():
                return self._random.choice("0123456789" if at and value[at - 1].isdigit() else "123456789")
            letters = "abcdef" if is_hex else ascii_lowercase if any_letter else "aeiou" if at % 2 else "bcdfglmnprst"
            return self._random.choice(letters.upper() if old.isupper() else letters)

        return _UNIT.sub(other, value)


def _field_kind(name: str, text: str) -> str | None:
    return (_FIELD_KINDS.get(name) or kind_of_field(name, text)) if text else None


def _by_paragraph(text: str, find: Callable[[str], Iterable[Span]], memo: dict[int, list[Span]]) -> list[Span]:
    """Prompts that differ in one line share the rest, which is then searched once."""
    spans, offset = [], 0
    for paragraph in text.split("\n\n"):
        if (remembered := memo.get(digest := _digest(paragraph))) is None:
            remembered = memo[digest] = unescaped_spans(paragraph, find)
        if remembered:
            spans += [(offset + start, offset + end, kind) for start, end, kind in remembered]
        offset += len(paragraph) + 2
    return spans


def _digest(text: str) -> int:
    return xxh3_64_intdigest(text.encode())
