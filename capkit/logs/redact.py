"""Replace what is sensitive in a request with made-up values of the same shape."""

import json
import random
import re
from collections import Counter
from collections.abc import Sequence
from string import hexdigits
from typing import Any

from capkit.apis.free_text import edit_data, edit_request, end_users
from capkit.apis.values import Body, parsed
from capkit.files import too_deep
from capkit.logs.patterns import CREDENTIAL, EMAIL, USER_ID, Span, kind_of_name, sensitive_spans

OWN_PATTERN = "match of your patterns"

_DOMAIN = "@example.com"
_MEMO_CHARS = 32 * 2**20
_BY_PARAGRAPH_FROM_CHARS = 2000


class Redactor:
    """Gives each sensitive value one stand-in for a whole sample, so that shared prefixes stay shared.

    Stand-ins are drawn in order of appearance, not computed from the value: a hash of a phone number can be reversed.
    """

    def __init__(self, patterns: Sequence[re.Pattern[str]] = ()) -> None:
        self.replaced: Counter[str] = Counter()  # distinct values, by kind
        self._patterns = patterns
        self._random = random.Random(0)
        self._stand_ins: dict[str, str] = {}
        self._taken: set[str] = set()
        self._memo: dict[str, str] = {}
        self._memo_chars = 0
        self._users: list[str] = []

    def request(self, body: Body) -> Body:
        """A redacted copy."""
        # An id without a digit, or a short one, may as well be a word or a quantity in the prompt.
        self._users = [user for user in end_users(body) if len(user) >= 6 and any(map(str.isdigit, user))]
        return edit_request(body, self._value)

    def _value(self, value: str | int, name: str) -> Any:
        kind = kind_of_name(name)
        if isinstance(value, int):  # a card or account number may be written as one
            number = int(self._stand_in(str(value), kind) if kind else self._prose(str(value)))
            return number if number == value or abs(number) < 2**63 else number // 100  # JSON writers stop at 64 bits
        if kind and value:
            return self._stand_in(value, kind)
        text = self._text(value)
        for user in self._users:
            if user in text:
                stand_in = self._stand_in(user, USER_ID).replace("\\", r"\\")
                text = re.sub(rf"(?<![A-Za-z0-9]){re.escape(user)}(?![A-Za-z0-9])", stand_in, text)
        return text

    def _text(self, text: str) -> str:
        if text.startswith(("{", "[")) and isinstance(data := parsed(text), dict | list) and not too_deep(data):
            return self._json_text(text)
        # Prompts that differ in one line share the rest, which is then searched once.
        if len(text) > _BY_PARAGRAPH_FROM_CHARS and not self._patterns and "PRIVATE KEY" not in text:
            return "\n\n".join(map(self._prose, text.split("\n\n")))
        return self._prose(text)

    def _json_text(self, text: str) -> str:
        """Tool arguments and results are JSON inside a string, and must still parse afterwards."""
        data = json.loads(text)  # orjson would round very long numbers
        if (edited := edit_data(data, self._value)) == data:
            return text
        indent = 2 if "\n" in text.strip() else None
        separators = (",", ":") if '": ' not in text else None
        return json.dumps(edited, ensure_ascii=text.isascii(), indent=indent, separators=separators)

    def _prose(self, text: str) -> str:
        if (known := self._memo.get(text)) is not None:
            return known
        spans: list[Span] = sensitive_spans(text)
        for pattern in self._patterns:
            spans += [(*match.span(), OWN_PATTERN) for match in pattern.finditer(text) if match[0]]
        pieces, done = [], 0
        for start, end, kind in sorted(spans, key=lambda span: (span[0], -span[1])):
            if end > done:
                start = max(start, done)
                pieces += [text[done:start], self._stand_in(text[start:end], kind)]
                done = end
        if self._memo_chars > _MEMO_CHARS:
            self._memo, self._memo_chars = {}, 0
        self._memo_chars += len(text) + 100
        self._memo[text] = edited = "".join([*pieces, text[done:]])
        return edited

    def _stand_in(self, value: str, kind: str) -> str:
        if value not in self._stand_ins:
            for _ in range(20):  # a value of one or two characters has few others of its shape
                made = self._made_up(value, kind)
                if made != value and made not in self._taken:
                    break
            self._stand_ins[value] = made
            self._taken.add(made)
            self.replaced[kind] += 1
        return self._stand_ins[value]

    def _made_up(self, value: str, kind: str) -> str:
        if kind == EMAIL or (kind != CREDENTIAL and "@" in value):
            return self._lookalike("x" * max(len(value) - len(_DOMAIN), 5)) + _DOMAIN
        return self._lookalike(value)

    def _lookalike(self, value: str) -> str:
        """Digits for digits and letters for letters. A UUID stays one, and words tokenise about as words do."""
        is_hex = len(value) >= 8 and all(char in hexdigits or char == "-" for char in value)
        chars = []
        for at, char in enumerate(value):
            if char.isdigit():
                char = self._random.choice("0123456789" if at and value[at - 1].isdigit() else "123456789")
            elif char.isalpha() and not (char in "nrt" and value[at - 1 : at] == "\\"):
                letter = self._random.choice("abcdef" if is_hex else "aeiou" if at % 2 else "bcdfglmnprst")
                char = letter.upper() if char.isupper() else letter
            chars.append(char)
        return "".join(chars)
