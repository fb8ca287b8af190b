"""Find credentials, e-mail addresses, phone and card numbers and user ids in text.

Prompts are long, so each search starts from a rare character or a literal, and no pattern reads a stretch twice.
"""

import re
from collections.abc import Iterator
from functools import lru_cache

Span = tuple[int, int, str]  # start, end, kind

CREDENTIAL, EMAIL, PHONE, CARD, USER_ID = "credential", "e-mail address", "phone number", "card number", "user id"

# A word starts here, also after an escaped line break in JSON that sits inside a prompt.
_START = r"(?:(?<![A-Za-z0-9_-])|(?<=\\[nrt]))"
_NOT_WORDS = r"(?=[\w.~+/=-]{0,200}(?:\d|[A-Z]{8}|[A-Za-z]{20}))"
_KEY_TAIL = re.compile(r"[_-][\w-]{12,}", re.ASCII)
_PREFIXED_KEY = re.compile(
    rf"{_START}(?:sk-(?:ant|proj|or|svcacct|admin)-|(?:[spr]k|xox[a-z]|xai|glpat|pplx|nvapi)-{_NOT_WORDS}|sk-(?=\w{{20}})"
    rf"|[sr]k[_-](?:live|test)[_-]|gh[pousr]_|github_pat_|(?:gsk|hf|npm|whsec|r8)_(?=[A-Za-z0-9]{{20}}))[\w-]{{8,}}",
    re.ASCII,
)
# Each pattern runs only on text that holds its literal. Group 1 is the secret.
_CREDENTIALS = {
    literal: re.compile(pattern, re.ASCII)
    for literal, pattern in {
        "IA": r"(A[KS]IA(?<![A-Z0-9]....)[A-Z0-9]{16})\b",
        "AIza": r"(AIza(?<![A-Z0-9+/]....)[\w-]{30,})",
        "ya29.": r"(ya29\.[\w.-]{20,}[\w-])",
        "SG.": r"(SG\.[\w-]{20,30}\.[\w-]{30,})",
        "eyJ": r"(eyJ(?:(?<![\w-]...)|(?<=\\[nrt]...))[\w-]{8,}+\.[\w-]{8,}+\.[\w-]*)",
        "earer ": rf"earer {_NOT_WORDS}([\w.~+/=-]{{8,}})",
        ": Basic ": r": Basic ([A-Za-z0-9+/=]{12,})",
        "assword is ": r"assword is [\"']?(?=[^\s\"']{0,60}\d)([^\s\"']{3,}[^\s\"'.,])",
        " is ": rf" is (?i:(?<=key is )|(?<=token is )|(?<=secret is ))[\"'`]?{_NOT_WORDS}([\w+/=-]{{16,}})",
        "://": r"://[^\s/:@]{0,100}:([^\s/@]{1,200})@",
        "PRIVATE KEY": r"BEGIN [A-Z ]{0,20}PRIVATE KEY(?: BLOCK)?-----((?:[^-]++|-(?!-))*+)",
    }.items()
}
_LETTER = r"A-Za-z0-9\u00c0-\u052f"  # scripts that put spaces between words
_DOMAIN = re.compile(rf"@(?:[{_LETTER}-]{{1,63}}+\.){{1,8}}(?!(?:png|jpe?g|gif|svg|webp)\b)[A-Za-z]{{2,24}}")
_MAILBOX_REVERSED = re.compile(rf"[{_LETTER}._%+-]*(?:'[{_LETTER}][{_LETTER}._%+-]*)?")

_DIGITS = re.compile(r"[0-9][0-9 ().\u00a0-]{6,}")
_NUMBER = re.compile(
    r"(?:(?<![A-Za-z0-9_])(?<![0-9][.-])|(?<=\\[nrt]))(?:"
    r"(?P<card>(?:[3-6]\d|2[2-7])\d\d(?:\d{9,15}|(?:[ -]\d{4}){3}|[ -]\d{6}[ -]\d{4,5}))"
    r"|\+[1-9](?:[ .\u00a0-]?\(?\d\)?){7,14}"
    r"|(?:1[ .-])?(?:\(\d{3}\) ?\d{3}[ .-]?|\d{3}-\d{3}-|\d{3}\.\d{3}\.|[2-9]\d\d \d{3}[ -])\d{4}"
    r"|(?!\d\d[.-]\d\d[.-]\d{4}\b)(?=\(?\d{2,5}\)?[ .-])\(?0[1-9](?:\)?[ .-]?\d){8,10}"
    r")(?![A-Za-z0-9_]|[.:-]\d)",
    re.ASCII,
)
_SAYS_PHONE = re.compile(r"(?i)(?:phone|\btel|mobile|\bcell|\bfax|whatsapp|\bcall (?:me|us))\b[^\d\n]{0,16}$")

_NAMES = {
    CREDENTIAL: r".*(password|passwd|pwd|passphrase|secret|(api|access|secret|private|account|subscription)key"
    r"|(?<!page)(?<!next)token|credentials?)|authorization|cookie|sig|x.*signature",
    USER_ID: r".*(user|customer|member|account|session)id|user(name)?",
    PHONE: r".*(phone|phonenumber|mobile)",
    CARD: r".*cardnumber|cvv|cvc",
}
_ENDING = r"(?i:ord|swd|pwd|ase|ret|key|ken|ial|als|kie|sig|ure|[ _r-]id|ame)"
_ASSIGNED = re.compile(
    rf"[:=](?:(?<={_ENDING}.)|(?<={_ENDING}[\"' ].)|(?<={_ENDING}[\\\"'][\"' ].))"
    r"(?= {0,3}(?:\\?[\"']([^\s\"'\\]{4,4096}+)\\?[\"']|([^\s\"'\\&,;<>(){}\[\]]{3,4096})(?<![.:])))"
)
_NAME_BEFORE = re.compile(r"([A-Za-z][\w-]*+(?: (?i:key|id))?)[\\\"' ]{0,2}$", re.ASCII)


@lru_cache(maxsize=4096)
def kind_of_name(name: str) -> str | None:
    """What a field of this name holds, if that is sensitive whatever it looks like."""
    plain = re.sub(r"[\W_]", "", name[-60:].lower())
    return next((kind for kind, pattern in _NAMES.items() if re.fullmatch(pattern, plain)), None)


def sensitive_spans(text: str) -> list[Span]:
    """Where a text is sensitive. Spans may overlap."""
    spans = [*_numbers(text), *_credentials(text)]
    if "@" in text:
        ends = {end for _, end, kind in spans if kind == CREDENTIAL}  # password@host in a URL is no address
        spans += [span for span in _addresses(text) if text.index("@", span[0]) not in ends]
    if ":" in text or "=" in text:
        spans += _assigned(text)
    return spans


def _credentials(text: str) -> Iterator[Span]:
    for tail in _KEY_TAIL.finditer(text) if "-" in text or "_" in text else ():
        for match in _PREFIXED_KEY.finditer(text, max(0, tail.start() - 6), tail.end()):
            yield *match.span(), CREDENTIAL
    for literal, pattern in _CREDENTIALS.items():
        if literal in text:
            for match in pattern.finditer(text):
                yield *match.span(1), CREDENTIAL


def _addresses(text: str) -> Iterator[Span]:
    for domain in _DOMAIN.finditer(text):
        at = domain.start()
        mailbox = _MAILBOX_REVERSED.match(text[max(0, at - 64) : at][::-1])
        start = at - len(mailbox[0].rstrip(".")) if mailbox else at
        if start and text[start - 1] == "\\":
            start += 1
        if start < at:
            yield start, domain.end(), EMAIL


def _numbers(text: str) -> Iterator[Span]:
    for run in _DIGITS.finditer(text):
        start, end = run.span()
        found = False
        for match in _NUMBER.finditer(text, max(0, start - 2), end + 2):
            if not match["card"] or _passes_luhn(match["card"]):
                found = True
                yield *match.span(), CARD if match["card"] else PHONE
        if not found and end - start < 20 and _SAYS_PHONE.search(text, max(0, start - 28), start):
            number = run[0].rstrip(" ().-")
            if 7 <= sum(map(str.isdigit, number)) <= 15 and not re.match(r"\d{4}-\d\d-\d\d", number):
                yield start, start + len(number), PHONE


def _passes_luhn(number: str) -> bool:
    digits = [int(digit) for digit in reversed(number) if digit.isdigit()]
    return (sum(digits[::2]) + sum(sum(divmod(2 * digit, 10)) for digit in digits[1::2])) % 10 == 0


def _assigned(text: str) -> Iterator[Span]:
    """Values after a telling name, as in `password=...`, `"user_id": "..."` or a URL's query."""
    for match in _ASSIGNED.finditer(text):
        name = _NAME_BEFORE.search(text, max(0, match.start() - 40), match.start())
        value = match[1] or match[2]
        if name is None:
            continue
        is_code = any(map(str.isdigit, value[:100])) or (len(value) >= 20 and value.isalpha())
        kind = kind_of_name(name[1]) or (CREDENTIAL if name[1] == "key" and is_code and len(value) > 15 else None)
        # Any other unquoted value is mostly prose or a variable, except as NAME=value in a URL or a shell.
        bare_assignment = text[match.start()] == "=" and match.start(2) == match.end() and value.isalpha()
        if kind and (match[1] or is_code or (bare_assignment and kind == CREDENTIAL and value != name[1])):
            yield *match.span(1 if match[1] else 2), kind
