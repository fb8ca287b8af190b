"""Find credentials and personal identifiers in text: by their form, or by the label before them.

Whether a value is found depends only on the text close to it, so texts that start alike are redacted alike. Prompts
are long, so each search starts from a rare character or a literal. Patterns are compiled and validators imported on
first use, since every command that reads a log imports this module.
"""

import re
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
from functools import cache, lru_cache
from importlib import import_module
from itertools import accumulate, groupby
from typing import NamedTuple

from capkit.apis.values import words

Span = tuple[int, int, str]  # start, end, kind

CREDENTIAL, EMAIL, PHONE, CARD, USER_ID = "credential", "e-mail address", "phone number", "card number", "user id"
NATIONAL_ID, ACCOUNT, IP_ADDRESS = "national id number", "account number", "IP address"
BIRTH_DATE, DOCUMENT = "birth date", "passport or licence number"
OWN_PATTERN = "match of your patterns"
KINDS = (CREDENTIAL, EMAIL, PHONE, CARD, USER_ID, NATIONAL_ID, ACCOUNT, IP_ADDRESS, BIRTH_DATE, DOCUMENT, OWN_PATTERN)


@cache
def _regex(pattern: str) -> re.Pattern[str]:
    return re.compile(pattern, re.ASCII)


# Credentials that have a form of their own

_NOT_WORDS = r"(?=[\w.~+/=-]{0,200}(?:\d|[A-Z]{8}|[A-Za-z]{20}))"
_KEY_TAIL = r"[_-][\w-]{12,}"
_PREFIXED_KEY = (
    rf"(?<![\w-])(?:sk-(?:ant|proj|or|svcacct|admin)-|(?:[spr]k|xox[a-z]|xapp|xai|glpat|pplx|nvapi|tvly)-{_NOT_WORDS}"
    r"|sk-(?=\w{20})|[sr]k[_-](?:live|test)[_-]|gh[pousr]_|github_pat_|(?:pypi|GOCSPX)-(?=[\w-]{0,9}[A-Z])"
    r"|(?:gsk|hf|npm|whsec|r8|shp(?:at|ss)|do[opr]_v1|lin_api|ntn|sbp|lsv2_pt)_(?=[A-Za-z0-9]{20}))[\w-]{8,}"
)
_ARGUMENTS = r"(?:[^\n|;]|\\\n){0,300}?"  # of one shell command
_ARGUMENT = r"[\"']?((?<=')[^'\n]{1,200}(?=')|(?<=\")[^\"\n]{1,200}(?=\")|(?!-)[^\s\"'`;]{1,200})"
_IN_PATH = r"(?=[\w/@-]{0,99}\d)([\w/@-]{12,})"
# Each pattern runs only on text that holds its literal. Group 1 is the secret.
_CREDENTIALS = (
    ("IA", r"(A[KS]IA(?<![A-Z0-9]....)[A-Z0-9]{16})\b"),
    ("AIza", r"(AIza(?<![A-Z0-9+/]....)[\w-]{30,})"),
    ("ya29.", r"(ya29\.[\w.-]{20,}[\w-])"),
    ("vs.", r"(hvs\.[\w-]{24,})"),
    ("SG.", r"(SG\.[\w-]{20,30}\.[\w-]{30,})"),
    ("eyJ", r"(eyJ(?<![\w-]...)[\w-]{8,}+\.[\w-]{8,}+\.[\w-]*)"),
    (":AA", r":(?<=\d{8}:)(AA[\w-]{30,})"),  # a Telegram bot
    ("$2", r"\$2[aby]\$\d\d\$([\w./]{53})"),  # bcrypt
    *((word, rf"{word}{_NOT_WORDS}([\w.~+/=-]{{7,}}[\w=])") for word in ("Bearer ", "bearer ")),
    ("Basic ", r"Basic (?=[a-zA-Z0-9]{0,40}(?:[a-z][A-Z0-9]+[a-z]+[A-Z0-9]+[a-z]*[A-Z0-9]|=))([A-Za-z0-9+/]{11,}=*)"),
    ("://", r"://[^\s/:@]{0,100}:([^\s/\"'<>]{1,200})@"),
    ("://", r"://([A-Za-z0-9]{20,100})@"),
    (".com/", rf"hooks\.(?:slack|zapier)\.com/(?:services|workflows|triggers|hooks/catch)/{_IN_PATH}"),
    ("/", rf"/(?:web)?hook(?:s|b2)?/(?=[\w/@-]{{0,99}}?(?:[A-Za-z0-9]{{16}}|-[0-9a-f]{{12}})){_IN_PATH}"),
    ("ookie: ", r"(?:ookie:|;) [\w.-]{1,40}=(?=[^\s;]{0,40}\d)([\w%.+/=-]{16,})"),
    (" BY '", r"IDENTIFIED (?:WITH \w+ )?BY '([^'\n]{3,200})'"),
    ("PASSWORD '", r"PASSWORD '([^'\s]{3,200})'"),
    ("assword is '", r"assword is '([^'\s]{3,200})'"),
    ("/with/", r"/with/key/([\w-]{16,})"),
    (" -", rf"curl\b{_ARGUMENTS}\s(?:-[A-Za-z]{{0,4}}[uU] ?|--(?:proxy-)?user[ =])[\"']?[^\s:]{{0,99}}:{_ARGUMENT}"),
    (" -", rf"curl\b{_ARGUMENTS}\s(?:-u|--user) [\"']?([\w-]{{16,}}):(?![^\s\"'])"),
    (" -p", rf"mysql(?:dump|admin)? {_ARGUMENTS}(?<= )-p{_ARGUMENT}"),
    (" -p", rf"(?:sshpass|docker login|az login|mongosh|mongo) {_ARGUMENTS}(?<= )-p ?{_ARGUMENT}"),
    ("redis-cli", rf"redis-cli {_ARGUMENTS}(?<= )-a {_ARGUMENT}"),
    ("(", r"uth ?=? ?\([\"'][^\"'\n]{1,99}[\"'], ?[\"']([^\"'\n]{3,200})[\"']\)"),
    (".login(", r"\.login\([^,()\n]{1,99}, ?[\"']([^\"'\n]{3,200})[\"']\)"),
)
# Looking for one character is many times faster than looking for several, so a literal's rarest goes first.
_CREDENTIAL_SEARCHES = [
    (min(literal, key="qwkyfgmpb.ucdlhrsnioate ".find), literal, pattern) for literal, pattern in _CREDENTIALS
]
_PRIVATE_KEY = (
    r"BEGIN [A-Z ]{0,20}PRIVATE KEY(?: BLOCK)?-----\s*+(?:[\w-]+: .*\s++)*+"
    r"((?:[A-Za-z0-9+/=]{16,}+[\s\"']*+)++(?:[A-Za-z0-9+/=\s]{1,24}(?=-----END))?)"
)

# What stands where a value would, in code, templates and manuals.
_TEMPLATE = (
    r"(?i)^(?:[$%][A-Za-z_]+%?$|[$%#][({]|[<{]|[(\[].*[)\]]$|[~.]{0,2}/[\w.-]+/|\w+://|\W*$|(?:your|insert|enter)[\W_])"
    r"|\{\w*\}|[$#]\{|\{\{|%s\b|\.\.\.|…|\*\*\*|^\D*xxxx|redacted|placeholder|[_-]here$"
)
_SHELL_VARIABLE = r"\$(?:[A-Z][A-Z0-9_]*|\d)\b"
_SECRET_WORD = r"(?i:password|passwd|pass|pwd?|secret|token|api|key|auth|credentials?|user|name)"
_NAMES_A_SECRET = (  # password, new_password, API_KEY, hashedPassword
    rf"(?!secret$){_SECRET_WORD}{{1,4}}\d?|(?=.{{0,40}}{_SECRET_WORD})"
    r"(?:[A-Za-z]{0,15}(?:[_. :-][A-Za-z]{0,15}){1,9}|[a-z]+(?:[A-Z][a-z]{2,}){1,4})\d?"
)
_TECHNICAL = (
    r"(?i:(?:sha|md|base|utf|u?int|float|bytes|aes|rsa|[her]s|oauth|argon|pbkdf|x|v|arg|var|str)[_-]?\d{1,3}"
    r"|(?:sha1|sha256|md5|b64|base64|argon2)[a-z_]+)"
)
_STOCK_WORDS = words(
    """none null nil undefined true false yes no on off n/a na nan empty unset default auto required optional
    str string text int integer number bool boolean bytes any object unknown hidden invalid incorrect wrong missing
    expired enabled disabled value input prompt include omit same-origin bearer basic example dummy fake test foo bar
    root admin guest anonymous nobody postgres ubuntu git www-data system assistant human self
    hello hey thanks bye goodbye please sure sorry okay help stop continue"""
)


def _is_placeholder(value: str) -> bool:
    """Whether a value is a template, a variable or a stock word, and so says nothing about anyone."""
    return bool(
        value.lower() in _STOCK_WORDS
        or _regex(_TEMPLATE).search(value)
        or _regex(_SHELL_VARIABLE).match(value)
        or _regex(f"{_TECHNICAL}|{_NAMES_A_SECRET}").fullmatch(value)
    )


def _credentials(text: str) -> Iterator[Span]:
    for tail in _regex(_KEY_TAIL).finditer(text) if "-" in text or "_" in text else ():
        for match in _regex(_PREFIXED_KEY).finditer(text, max(0, tail.start() - 6), tail.end()):
            if not _regex(r"(?i)xxxx|your|_here$|-here$").search(match[0]):
                yield *match.span(), CREDENTIAL
    for rare, literal, pattern in _CREDENTIAL_SEARCHES:
        if rare in text and literal in text:
            for match in _regex(pattern).finditer(text):
                if not _is_placeholder(match[1]):
                    yield *match.span(1), CREDENTIAL


def private_keys(text: str) -> Iterator[Span]:
    """The only values that may run over an empty line."""
    if "PRIVATE KEY" in text:
        yield from ((*match.span(1), CREDENTIAL) for match in _regex(_PRIVATE_KEY).finditer(text))


# E-mail addresses

_LETTER = r"A-Za-z0-9\u00c0-\u052f"  # scripts that put spaces between words
_DOMAIN = rf"@((?:[{_LETTER}-]{{1,63}}+\.){{1,8}})([A-Za-z]{{2,24}}+)(?![0-9]|_[A-Za-z])"
_MAILBOX_REVERSED = rf"[{_LETTER}._%+-]*(?:'[{_LETTER}][{_LETTER}._%+-]*)?"
_USUAL_ENDINGS = words("com org net edu gov")
_OTHER_ENDINGS = words(
    """png jpg jpeg gif svg webp js ts css json html txt tgz service socket timer target
    data weight weights bias values shape grad real imag mat matrix"""
)


def _addresses(text: str) -> Iterator[Span]:
    for domain in _regex(_DOMAIN).finditer(text):
        at = domain.start()
        backwards = _regex(_MAILBOX_REVERSED).match(text[max(0, at - 64) : at][::-1])
        mailbox = backwards[0][::-1].lstrip(".+-") if backwards else ""
        start = at - len(mailbox)
        if mailbox.strip("_") and _is_address(mailbox, domain, text[max(0, start - 3) : start]):
            yield start, domain.end(), EMAIL


def _is_address(mailbox: str, domain: re.Match[str], before: str) -> bool:
    """A matrix product, a versioned package, an image's scale and an SSH login have the same form."""
    host, ending, after = domain[1][:-1], domain[2].lower(), domain.string[domain.end() : domain.end() + 1]
    if mailbox == "git" or before == "://" or _regex("[a-z][A-Z]").fullmatch(domain[2]):
        return False
    is_code = after in ("(", "[") or ending in _OTHER_ENDINGS or _regex(r"(?:self|this|np|torch|v?\d+)\b").match(host)
    return ending in _USUAL_ENDINGS or not (is_code or len(host) == 1 or len(mailbox) + len(host) <= 4)


# Numbers that have a form of their own


def _valid(*modules: str, **options: bool) -> Callable[[str], bool]:
    """A check by python-stdnum, which knows each number's check digits and ranges."""
    return lambda number: any(
        import_module(f"stdnum.{module}").is_valid(_regex(r"\W").sub("", number), **options) for module in modules
    )


def _is_dialable(number: str) -> bool:
    import phonenumbers

    try:
        reason = phonenumbers.is_possible_number_with_reason(phonenumbers.parse(number))
    except phonenumbers.NumberParseException:
        return False
    return reason == phonenumbers.ValidationResult.IS_POSSIBLE


def _is_personal_ip(written: str, private: bool = False) -> bool:
    """Addresses of networks, masks and the machine itself are part of a program, as private ones mostly are."""
    import ipaddress

    try:
        address = ipaddress.ip_address(written)
    except ValueError:
        return False
    if address.is_loopback or address.is_link_local or address.is_multicast or address.is_reserved:
        return False
    is_private = not address.is_global and _regex(r"10\.|172\.|192\.168|[fF0]").match(written)
    return address.packed[-1] != 0 and (private or not is_private)


class _Form(NamedTuple):
    kind: str
    pattern: str
    check: Callable[[str], bool] = bool


_IPV4 = r"\d{1,3}(?:\.\d{1,3}){3}"
_IPV6 = r"(?i:[0-9a-f]{4}:[0-9a-f]{1,4}(?:::?[0-9a-f]{1,4}){1,6})"
_IBAN = r"[A-Z]{2}\d\d(?: ?[A-Z0-9]{4}){2,7}(?: ?[A-Z0-9]{1,3})?"
_FORMS = (
    _Form(CARD, r"(?:[4-6]\d|2[2-7]|35)\d\d(?:[ -]?\d{4}){3}|3[04678]\d\d[ -]?\d{6}[ -]?\d{4,5}", _valid("luhn")),
    _Form(ACCOUNT, rf"{_IBAN}|[a-z]{{2}}\d\d[a-z0-9]{{4}}\d{{7}}[a-z0-9]{{0,19}}", _valid("iban", check_country=False)),
    _Form(NATIONAL_ID, r"\d{3}-\d\d-\d{4}", _valid("us.ssn", "us.itin")),
    _Form(NATIONAL_ID, r"\d{3}\.\d{3}\.\d{3}-\d\d", _valid("br.cpf")),
    _Form(NATIONAL_ID, r"[\dXYZ]\d{7}-?[A-Z]", _valid("es.dni", "es.nie")),
    _Form(NATIONAL_ID, r"[A-Z]{6}\d\d[A-Z]\d\d[A-Z]\d{3}[A-Z]", _valid("it.codicefiscale")),
    _Form(NATIONAL_ID, r"[A-Z]{4}\d{6}[HM][A-Z]{5}\w\d", _valid("mx.curp")),
    _Form(NATIONAL_ID, r"[12] \d\d \d\d \d[\dAB] \d{3} \d{3} \d\d", _valid("fr.nir")),
    _Form(NATIONAL_ID, r"[1-8]\d{5}(?:19|20)\d{9}[\dX]", _valid("cn.ric")),
    _Form(NATIONAL_ID, r"[A-CEGHJ-PR-TW-Z]{2}(?: \d\d \d\d \d\d |\d{6})[A-D](?<![A-F]{2}.{7})"),  # United Kingdom
    # Versions, sections and object identifiers have few digits, or start with two parts of one digit.
    _Form(IP_ADDRESS, rf"(?<![A-Za-z]/)(?<![=~<>]=)(?!\d\.\d\.)(?=[\d.]{{9}}){_IPV4}|{_IPV6}", _is_personal_ip),
    _Form(PHONE, r"\+(?!\d+\.\d+\b(?!\.\d))[1-9](?:[ .\u00a0-]?\(?\d\)?){6,14}(?<!\))", _is_dialable),
    _Form(PHONE, r"(?:1[ .-])?(?:\(\d{3}\) ?\d{3}[ .-]?|\d{3}-\d{3}-|\d{3}\.\d{3}\.|(?<!\d )[2-9]\d\d \d{3}[ -])\d{4}"),
    _Form(PHONE, r"(?<!\d )0[1-9](?:(?: \d\d){4}|(?:\.\d\d){4})(?! \d\d )"),
    _Form(PHONE, r"(?<!\d )\(?0[1-9]\d{0,3}\)?[ -](?:\d{3,4}[ -]\d{3,4}|\d{6,8})", lambda number: len(number) > 10),
)
_NUMBER_START, _NUMBER_END = r"(?<![A-Za-z0-9_])(?<![0-9][.-])", r"(?![A-Za-z0-9_]|[.-]\d)"
_DIGITS = r"[0-9](?:[0-9A-Za-f]|[ ().:\u00a0-]{1,2}(?=[0-9A-Z])|::?){6,}+"
_NUMBERS_A_THING = (
    r"(?i)(?:\b(?:order|invoice|tracking|ticket|part|sku|isbn|serial|ref|reference|section|clause|paragraph|build"
    r"|release|kernel|firmware|imei|oid|rfc ?\d+)|version)(?:[ _]?(?:number|no|id|is))?[\W_]{0,6}$"
)


@cache
def _any_form() -> re.Pattern[str]:
    return _regex(rf"{_NUMBER_START}(?=[\w+(])(?=(?:{'|'.join(form.pattern for form in _FORMS)}){_NUMBER_END})")


def _numbers(text: str) -> Iterator[Span]:
    for run in _regex(_DIGITS).finditer(text):
        done = 0
        for place in _any_form().finditer(text, max(0, run.start() - 6), run.end() + 8):
            start = place.start()
            if start >= done and not _regex(_NUMBERS_A_THING).search(text, max(0, start - 24), start):
                for span in _forms_at(text, start):
                    done = span[1]
                    yield span


def _forms_at(text: str, start: int) -> Iterator[Span]:
    for form in _FORMS:
        if match := _regex(f"(?:{form.pattern}){_NUMBER_END}").match(text, start):
            # Where a form has no fixed length, the words or numbers after it may look like more groups.
            for dropped in range(4 if form.kind in (ACCOUNT, PHONE) else 1):
                number = match[0].rsplit(" ", dropped)[0]
                if (not dropped or _regex(form.pattern).fullmatch(number)) and form.check(number):
                    yield start, start + len(number), form.kind
                    return


# Values that only their label gives away


class _Labelled(NamedTuple):
    kind: str
    labels: str  # a hyphen stands for a space, an underscore, a hyphen or nothing
    pattern: str = ""  # of the value, if it has a form
    check: Callable[[str], bool] = bool


def _serial(fewest_digits: int) -> str:
    """Capitals and digits, perhaps in groups; not a date, an amount or a round number."""
    return (
        rf"(?!\d{{4}}-\d\d-\d\d\b|\d\d?[./-]\d\d?[./-]\d{{4}}\b|\d+\.\d+\b(?![.-]\d)|\d\d?0{{3,}}\b)"
        rf"(?=(?:[A-Za-z ./-]{{0,7}}\d){{{fewest_digits}}})"
        r"(?:[A-Z]{1,4}[ -])?[A-Za-z]{0,6}\d[A-Za-z0-9]*+(?:[./-][A-Z0-9]++| \d{2,}+[A-Z]?\b(?![./-]\d\d?\b)){0,7}"
    )


_MONTH = r"[A-Za-z][A-Za-zäçéû]{2,9}"
_DAY = r"\d\d?(?:st|nd|rd|th|\.)?"
_DATE = (
    rf"\d{{4}}[./-]\d\d?[./-]\d\d?|\d\d?[./-]\d\d?[./-]\d\d(?:\d\d)?|(?:19|20)\d{{6}}|\d{{4}}年\d\d?月\d\d?日"
    rf"|{_DAY}(?: of | de |[ /-]?){_MONTH}(?: de)?\.?,?[ /-]?\d\d(?:\d\d)?|{_MONTH}\.? {_DAY},? \d{{4}}"
)
_PASSWORD = _Labelled(CREDENTIAL, "password passwd passphrase passcode passwort contraseña senha mot-de-passe db-pass")
_KEY = _Labelled(
    CREDENTIAL,
    """api-key access-key secret-key private-key account-key subscription-key signing-key encryption-key master-key
    license-key app-key auth-key key-base client-secret api-secret app-secret jwt-secret webhook-secret
    api-token access-token auth-token authorization-token refresh-token session-token bot-token""",
)
_MAYBE_PASSWORD = _Labelled(CREDENTIAL, "pass pw pwd secret")
_MAYBE_KEY = _Labelled(
    CREDENTIAL, "token key auth authorization credential credentials cookie sig amz-signature goog-signature"
)
_USER_NAME = _Labelled(USER_ID, "user-name user-id customer-id member-id account-id session-id patient-id employee-id")
_MAYBE_USER = _Labelled(USER_ID, "user")
_LABELLED = (
    *(_PASSWORD, _KEY, _MAYBE_PASSWORD, _MAYBE_KEY, _USER_NAME, _MAYBE_USER),
    _Labelled(
        CREDENTIAL, "pin-code pin-number my-pin card-pin otp verification-code one-time-code 2fa-code", r"\d{4,8}"
    ),
    _Labelled(CARD, "cvv cvv2 cvc security-code", r"\d{3,4}"),
    _Labelled(CARD, "card-number card-no credit-card debit-card", _serial(12)),
    _Labelled(
        PHONE,
        """phone phones telephone tel telefon teléfono téléphone mobile cell fax whatsapp
        call-me call-us text-me reach-me""",
        r"(?!\d{4}-\d\d-\d\d|\d+\.\d+\b(?!\.\d))\+?\(?\d(?:[ ().\u00a0/-]{0,2}\d){6,14}",
    ),
    _Labelled(
        NATIONAL_ID,
        """ssn social-security social-insurance national-insurance national-id nino nhs aadhaar tax-id taxpayer-id
        tax-file itin tin sin ein cpf dni bsn personnummer pesel steuer-id id-card identity-card medicare pan""",
        _serial(7) + r"|[A-Z]{5}\d{4}[A-Z]",
    ),
    _Labelled(
        DOCUMENT,
        """passport reisepass passnummer pasaporte passeport driver-license drivers-license driver's-license
        driver's-licence drivers-licence driving-licence license-number licence-number""",
        _serial(4),
    ),
    _Labelled(PHONE, "call text sms", r"[2-9]\d\d[2-9]\d{6}"),
    _Labelled(ACCOUNT, "iban", _IBAN),
    _Labelled(ACCOUNT, "sort-code bsb", r"\d\d[ -]?\d\d[ -]?\d\d|\d{3}-\d{3}"),
    _Labelled(
        ACCOUNT,
        """account acct acc a/c kontonummer routing aba policy-number policy-no member-number membership-number
        customer-number patient-number mrn medical-record""",
        _serial(6),
    ),
    _Labelled(
        BIRTH_DATE,
        """dob d.o.b date-of-birth birth-date birthday born geburtsdatum geboren date-de-naissance fecha-de-nacimiento
        data-de-nascimento né-le née-le 生年月日 出生日期""",
        _DATE,
    ),
    _Labelled(
        IP_ADDRESS,
        "client-ip user-ip source-ip my-ip remote-addr forwarded-for ip-address",
        f"{_IPV4}|{_IPV6}",
        lambda written: _is_personal_ip(written, private=True),
    ),
)
_BY_LABEL = {label.replace("-", ""): row for row in _LABELLED for label in row.labels.split()}

_LABEL_REACH_CHARS = 70
_WHOSE = r"(?: (?:for|of|on|to|we|I|you|they|that)(?: [\w'.@-]{1,30}){1,4}?(?= is|:))?(?: \([^()\n]{1,20}\))?"
_XML_OR_YAML_VALUE = r"[\"']?,?\s{1,20}[\"']?value[\"']?(?=[:=])"
_BEFORE_NUMBER = (
    rf"(?i)(?:(?:[ _-]| \((?=\w+\.? \w*\d))?(?:number|num|no|nr|nº|id|card|code)\b\.?){{0,2}}"
    rf"{_WHOSE}(?!\()[ \t\"'`*\].,]{{0,9}}"
    r"(?:(?:is|was|on|at|am|the|ist|lautet|es|est|le|el)\b|=>|\*\*|[:：=>#|(– -]){0,5}\s{0,20}[\[\"'`*#]{0,3}"
)
_AFTER_NUMBER = r"(?![0-9]|[A-Za-z_]{2}|[.,]\d\d?\b|%)"
_BEFORE_WORD = (
    rf"(?:{_XML_OR_YAML_VALUE}|{_WHOSE})[\"'`\]*]{{0,3}}(?:: ?(?:str|string|String)(?= =))?"
    r"(?P<sign>:\n(?=\S)|[ \t]{0,20}(?:=>|:=|[:：=](?![:=]))(?:\*\*)?[ \t]{0,20}"
    r"|(?: \w{1,20}=\"[^\"\n]{0,200}\"){0,3}>\s{0,20}| (?:is|was|to):? |, ?(?=[\"'])|[ \t]{1,20})"
    r"(?:(?P<list>\[\s*(?=[\"'\d]))|<!\[CDATA\[|(?<=tion: )[Tt]oken |(?<=ookie: )[\w.-]{1,40}=)?"
)
_BARE = r"(?:[!#-%*+.-:=?-Z^-_a-z~|-]|[\u00c0-\u052f]|&(?![\w.-]{1,40}[=;]|&))"
_WORD = (
    r"[bu]?(?P<quote>[\"'`])(?P<quoted>(?:(?!(?P=quote)).){1,4096}+)(?P=quote)(?![A-Za-z0-9])"
    rf"|(?P<bare>{_BARE}{{3,100}}+)"  # judged by its start, so that a long run of labels costs linear time
)
_NAME_BEFORE = r"[\w-]{0,40}$"
_NOT_SECRET_NAME = r"(?i)(?:page|next|continuation|sync|cancel|[be]os|pad|unk|sep|cls|mask|public)[_-]?$"
_RANDOM = (
    r"(?=\S*[A-Za-z])(?=\S*\d[A-Za-z]+\d|\S*\d{3})(?!\S*\.[a-z]{2,4}$)[\w.~+/=%:|$-]{6,}"
    r"|(?:[a-z]{0,3}+[A-Z]{1,3}+){8,}[a-z]*"
)
_CODE = (  # the name of a variable or a type, a small number, a pointer or an option
    r"[A-Za-z_$][\w$]{0,30}(?:\??\.[A-Za-z_$][\w$]{0,30})+|_*[A-Za-z]+\d{0,2}(?:_+[A-Za-z]+\d{0,2})+_*"
    r"|(?:[A-Z][a-z]{2,}){2,}|0x\w{1,8}|-?\d{1,3}|[*&!-]+[A-Za-z_.-]+"
)
_BETWEEN_STRINGS = r"[\s,;:)}\]+.]|.*[\s(]$"
_PERSONS_HANDLE = r"[a-z]{3,}|[\w-]*[\d_][\w-]*|[A-Za-z]\w*(?:[.@+-]\w+)+|[A-Z]\w+ [A-Z]\w+"
_MIXED = r"(?=.*[A-Za-z])(?=.*\d|.*\w[!@#$%^&*])(?!\d+-[a-z-]+$).{5,}"

# What follows a name is sure to be a value, or may be a variable, or may be the sentence's next word.
_LITERAL, _EXPRESSION, _PROSE = "literal", "expression", "prose"


@cache
def _any_label() -> re.Pattern[str]:
    """For text in lower case. Grouping by first letter makes it several times faster."""
    labels = sorted((label for row in _LABELLED for label in row.labels.split()), key=lambda it: (it[0], -len(it)))
    branches = [
        f"{first}(?:{'|'.join('[ _-]?'.join(map(re.escape, label[1:].split('-'))) for label in group)})"
        for first, group in groupby(labels, key=lambda label: label[0])
    ]
    return _regex(f"(?:{'|'.join(branches)})(?=number|[^a-z]|no\\b|$)")


def _labels(text: str, start: int, end: int) -> Iterator[tuple[_Labelled, int, int]]:
    for match in _any_label().finditer(text[start:end].replace("İ", "I").lower()):
        row, at = _BY_LABEL[match[0].replace(" ", "").replace("_", "").replace("-", "")], start + match.start()
        before = text[at - 1 : at]
        starts_word = not (before.isascii() and before.isalnum()) or (before.islower() and text[at].isupper())
        if starts_word or row in (_PASSWORD, _KEY) or match[0] == "token":
            yield row, at, start + match.end()


@cache
def _any_clue() -> re.Pattern[str]:
    """What every labelled value has or follows: a digit among others or beside a letter, or a sign after a label."""
    endings = {label[-2:] for row in _LABELLED if not row.pattern for label in row.labels.split()}
    ending = f"(?i:{'|'.join(sorted(endings))}|ue|is)"  # also of `value=` and `is`
    digit = r"(?<=\d)(?:(?<=[A-Za-z_!@#$%&*].)|(?=[A-Za-z]|\d\d|\d?[ ./-]\d))"
    sign = rf"(?<=\D)(?:(?<={ending}.)|(?<={ending}\W.)|(?<={ending}\W\W.)|(?<=  =)|(?<=\">)|(?<=\w!))"
    return _regex(rf"[0-9:：=>\"!](?:{digit}|{sign})(?s:.){{0,{_LABEL_REACH_CHARS}}}")


def _near_clues(text: str) -> list[list[int]]:
    stretches: list[list[int]] = []
    for clue in _any_clue().finditer(text):
        start = max(0, clue.start() - _LABEL_REACH_CHARS)
        if stretches and start <= stretches[-1][1]:
            stretches[-1][1] = clue.end()
        else:
            stretches.append([start, clue.end()])
    return stretches


def _labelled(text: str) -> Iterator[Span]:
    done = 0
    for stretch in _near_clues(text):
        for row, start, end in _labels(text, *stretch):
            if start >= done:
                for span in _number_after(text, row, end) if row.pattern else _word_after(text, row, start, end):
                    done = span[1]
                    yield span


def _number_after(text: str, row: _Labelled, end: int) -> Iterator[Span]:
    gap = _regex(_BEFORE_NUMBER).match(text, end)
    while gap and (value := _regex(f"(?:{row.pattern})(?:{_AFTER_NUMBER}|(?=T\\d))").match(text, gap.end())):
        if row.check(value[0]):
            yield *value.span(), row.kind
        gap = _regex(r"[\"'],\s*[\"']").match(text, value.end())  # the next in a list


def _word_after(text: str, row: _Labelled, start: int, end: int) -> Iterator[Span]:
    gap = _regex(_BEFORE_WORD).match(text, end)
    value = gap and _regex(_WORD).match(text, gap.end())
    while gap and value and (stem := _regex(_NAME_BEFORE).search(text, max(0, start - 40), start)):
        group = "quoted" if value["quote"] else "bare"
        word = value["quoted"] or value["bare"].rstrip(".:?*")
        setting = _setting(text, stem.start(), end, gap["sign"], value)
        if setting and _holds(row, stem[0], text[start:end], word, setting):
            # In a file of environment variables, only a space ends a value.
            rest = r"[^\s\"'`;\\]" if gap["sign"] == "=" and text[start:end].isupper() else _BARE
            if group == "bare" and (whole := _regex(f"{rest}+").match(text, value.start())):
                word = whole[0].rstrip(".,:?*)]}")
            yield value.start(group), value.start(group) + len(word), row.kind
        comma = _regex(r",\s*").match(text, value.end()) if gap["list"] else None
        value = comma and _regex(_WORD).match(text, comma.end())


def _setting(text: str, start: int, end: int, sign: str, value: re.Match[str]) -> str | None:
    """How sure the syntax is that a value follows the name at `text[start:end]`. None if it cannot be one."""
    name, before, after = text[start:end], text[start - 1 : start], text[value.end() : value.end() + 2]
    if ">" in sign and "=>" not in sign:
        is_tag = _regex(r'(?:[<:]|(?:name|key)="[\w.]*)$').search(text, max(0, start - 60), start)
        return _LITERAL if is_tag and _regex(r"\s{0,20}</|]]").match(text, value.end()) else None
    if value["quote"]:
        if _regex(_BETWEEN_STRINGS).match(value["quoted"]):  # as in input("Password: ") + input("Again: ")
            return None
        is_listed = sign.strip() == "," or (sign.strip() in ("", "to") and not text[end - 1].isupper())
        return _PROSE if is_listed else _LITERAL
    if after != "</" and after.startswith(("(", "[", "{", "<")) and _regex(r"[\w.$?:-]+").fullmatch(value["bare"]):
        return None
    if sign == "=" and (name.isupper() or before in ("?", "&", ";") or name.startswith("-")):
        return _EXPRESSION if _regex("[A-Z_]+").fullmatch(value["bare"]) or after[:1] == ")" else _LITERAL
    is_yaml = sign == ": " and after[:1] in ("", "\n", "\r") and name.lower().endswith(("password", "_pass"))
    if is_yaml or (sign == "=" and before != "." and after[:1] not in (",", ")")):
        return _EXPRESSION if _regex(_CODE).fullmatch(value["bare"]) else _LITERAL
    return _EXPRESSION if _regex("[:：=]").search(sign) else _PROSE


def _holds(row: _Labelled, stem: str, label: str, value: str, setting: str) -> bool:
    """Whether a value under the name `stem + label` is what the label says. A vaguer label needs a clearer value."""

    def looks(pattern: str) -> bool:
        return bool(_regex(pattern).fullmatch(value))

    is_literal, in_environment = setting == _LITERAL, bool(stem) and (stem + label).isupper()
    if len(value) < 3 or _is_placeholder(value) or (not is_literal and looks(_CODE)):
        return False
    if row is _MAYBE_USER:  # also the speaker of a line in a transcript
        if is_literal:
            return looks(_PERSONS_HANDLE)
        return label.islower() and looks(r"(?=.*\d\d)[\w-]{5,}" if setting == _EXPRESSION else r"[a-z]+[_-]\d{3,}")
    if row is _USER_NAME:
        return (is_literal or looks(r".*\d.*")) and bool(re.fullmatch(r"[\w.@|:+=-]+( [A-Z]\w+)?", value))
    if row is _MAYBE_KEY:
        if label.lower() == "key":  # mostly of a map, a cache or a table
            return (in_environment or not stem) and len(value) >= 16 and looks(_RANDOM)
        is_set = is_literal and in_environment and looks(r"[a-z]{12,}")
        return not _regex(_NOT_SECRET_NAME).search(stem) and (is_set or looks(_RANDOM))
    if " " in value:  # a pass phrase, unless it is a message
        return row is _PASSWORD and is_literal and looks(r"[a-z0-9]+( [a-z0-9]+)+")
    if is_literal and (row is not _MAYBE_PASSWORD or in_environment or label.lower() in ("pwd", "secret")):
        return True
    if setting == _PROSE and label.lower() == "pass" and not stem:  # a verb
        return False
    return looks(_MIXED) or looks(_RANDOM) or (row is not _MAYBE_PASSWORD and looks(r"\d{6,}"))


@lru_cache(maxsize=4096)
def _label_of(name: str) -> tuple[_Labelled, int, int] | None:
    for row, start, end in _labels(name, 0, len(name)):
        if end == len(name) or (row.pattern and _regex(_BEFORE_NUMBER).fullmatch(name, end)):
            return row, start, end
    return None


def kind_of_field(name: str, value: str) -> str | None:
    """What a JSON field holds, if its name and its value agree that it is sensitive."""
    if not (label := _label_of(name[-60:])):
        return None
    row, start, end = label
    if row.pattern:
        return row.kind if _regex(row.pattern).fullmatch(value) and row.check(value) else None
    return row.kind if _holds(row, name[-60:][:start], name[-60:][start:end], value, _LITERAL) else None


_COLUMN = r" ?\"?[A-Za-z][\w .#/-]{0,30}+\"? *+"
_HEADER = rf"\n\|?{_COLUMN}(?:([|\t]|[,;](?! )){_COLUMN})++\|?\r?(?=\n)"


def _in_tables(text: str) -> Iterator[Span]:
    """Cells of CSV, TSV and Markdown tables, which have their label at the top of their column."""
    done = 0
    for header in _regex(_HEADER).finditer(f"\n{text}"):
        names = [name.strip('\n\r "') for name in header[0].split(header[1])]
        if header.start() < done or not any(map(_label_of, names)):
            continue
        cell_pattern = _regex(f'(?:^|{re.escape(header[1])}) *("[^"]*"|[^{header[1]}]*)')
        for line in _regex(r"(?m)^.*").finditer(text, header.end()):
            if len(cells := list(cell_pattern.finditer(f" {line[0]}"))) != len(names):
                break
            done = line.end()
            for name, cell in zip(names, cells, strict=True):
                if (value := cell[1].strip('\r "')) and (kind := kind_of_field(name, value)):
                    start = line.start() - 1 + cell.start(1) + cell[1].index(value)
                    yield start, start + len(value), kind


def sensitive_spans(text: str) -> list[Span]:
    """Where a text is sensitive, private keys aside. Spans may overlap."""
    spans = [*_numbers(text), *_credentials(text), *_labelled(text)]
    if "\n" in text:
        spans += _in_tables(text)
    if "@" in text:
        ends = {end for _, end, kind in spans if kind == CREDENTIAL}  # password@host in a URL is no address
        spans[:0] = [span for span in _addresses(text) if text.index("@", span[0]) not in ends]
    return spans


# JSON inside a prompt

_ESCAPE = r"\\(?<!\\\\)\\*+(u[0-9a-fA-F]{4}|[nrtbf\"/])"
_ESCAPED = {"n": "\n", "r": "\r", "t": "\t", "b": "\b", "f": "\f", '"': '"', "/": "/"}


def unescaped_spans(text: str, find: Callable[[str], Iterable[Span]]) -> list[Span]:
    """What `find` finds once JSON's escapes are read, however deeply nested, as places in the text as it stands."""
    if "\\" not in text:
        return list(find(text))
    plain = _regex(_ESCAPE).sub(lambda escape: _ESCAPED.get(escape[1]) or chr(int(escape[1][1:], 16)), text)
    if not (spans := list(find(plain))):
        return spans
    escapes = [escape.span() for escape in _regex(_ESCAPE).finditer(text)]
    shifts = [0, *accumulate(end - start - 1 for start, end in escapes)]
    places = [start - shift for (start, _), shift in zip(escapes, shifts, strict=False)]
    return [
        (start + shifts[bisect_left(places, start)], end + shifts[bisect_left(places, end)], kind)
        for start, end, kind in spans
    ]
