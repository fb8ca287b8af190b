"""Decide whose fault a failure is, when to try again, and when a route is not worth another call."""

import random
import re
import time
from email.utils import parsedate_to_datetime
from http.client import responses as STATUS_PHRASES

from capkit.apis.values import as_dict, dicts
from capkit.calls import Call

TRIAL_CALLS = 10  # a route that fails this many before its first success is refusing
ROUTE_WIDE_CALLS = 3  # fewer are enough when the failure is plainly not the row's doing
_OUTAGE_CALLS = 25  # failures of that kind in a row, on a route that had been answering
_LONGEST_WAIT_S = 120
_ACCOUNT_STATUSES = (401, 402, 407, 429)  # about the key or the account, whatever the row
# Google and AWS refuse a key or a token with a 400 or a 403, and say so by these names.
_BAD_CREDENTIALS = re.compile(r"API_KEY_(INVALID|EXPIRED)|ExpiredToken|UnrecognizedClient|InvalidSignature")
_BUSY = re.compile(r"Throttling|ModelNotReady|RESOURCE_EXHAUSTED")  # their rate limits, which need name no wait
_WAITING_IS_USELESS = re.compile(r"insufficient_quota|[Rr]equest too large")

_HINTS = {
    401: "Check the key in the variable that `key_env` names, and `key_header`.",
    402: "Check the account's credit.",
    403: "Check what the key may use.",
    404: "Check `base_url`, `api` and the model's name.",
    405: "Check `base_url` and `api`.",
    407: "Check the proxy's login.",
    429: "Check the account's limits, or lower `concurrency`.",
}
# An error message can echo a prompt or a key, so only the stock words of error messages are repeated.
_STOCK_WORDS = frozenset(
    """a access account an api api_error api-key are auth authentication authentication_error authorization available
    bad balance be billing body cannot connected context credit credits db denied deployment deployments does error
    exceeded exceeds exist expired failed field for forbidden found gateway header in incorrect insufficient
    insufficient_quota internal invalid invalid_api_key invalid_request_error is key length limit limited long low
    max_completion_tokens max_tokens method missing model model_not_found must name no not not_found_error of or
    overloaded overloaded_error parameter passed permission permission_error provided provider proxy quota rate
    rate_limit_error request required server service such support supported temperature the this timeout to token
    tokens too top_k top_p unauthorized unavailable unknown unrecognized unsupported upstream url valid version with
    x-api-key your""".split()  # noqa: SIM905
)


def retry_after_s(call: Call, tries: int) -> float | None:
    """How long to wait before trying again, as the official SDKs would; None if trying again is pointless."""
    status, advice = call.status or 0, call.headers.get("x-should-retry")
    # A call that timed out or broke off midway may have been billed, and is evidence about the route.
    unanswered = call.error in ("connection_failed", "disconnected") and call.status is None
    passing = (
        status in (408, 409, 429)
        or (status >= 500 and status not in (504, 524))
        or (advice == "true" and status >= 400)
    )
    if not (unanswered or passing) or advice == "false":
        return None
    wait_s = wait_after_s(call, tries)
    return wait_s if wait_s <= _LONGEST_WAIT_S else None


def wait_after_s(call: Call, tries: int) -> float:
    """The wait that the route asks for, or else one that grows. A wait of zero would use up every retry at once."""
    return _asked_wait_s(call) or min(0.5 * 2 ** min(tries - 1, 4), 8) * random.uniform(0.75, 1)


def is_rate_limited(call: Call, text: str, was_answering: bool) -> bool:
    """Whether a route only asks for calls to come more slowly. A spent quota has the same status."""
    if call.status != 429 or call.headers.get("x-should-retry") == "false" or _WAITING_IS_USELESS.search(text[:4000]):
        return False
    return was_answering or _asked_wait_s(call) is not None or bool(_BUSY.search(_error_names(call)))


def is_not_the_rows(call: Call) -> bool:
    """Whether a failure cannot be the row's doing: a limit, a key or no connection."""
    return call.error == "connection_failed" or call.status in _ACCOUNT_STATUSES or refuses_credentials(call)


def refuses_credentials(call: Call) -> bool:
    """Whether a route says that the key or token is no good."""
    return call.status == 401 or (call.status in (400, 403) and bool(_BAD_CREDENTIALS.search(_error_names(call))))


def _error_names(call: Call) -> str:
    error = as_dict(as_dict(call.body).get("error"))
    reasons = [detail.get("reason") for detail in dicts(error.get("details"))]
    return " ".join(map(str, [call.headers.get("x-amzn-errortype"), error.get("status"), *reasons]))


def may_be_outage(call: Call) -> bool:
    """Whether a failure is what any row gets from a route that is down, or whose token has expired."""
    is_cut = call.error in ("timeout", "disconnected", "stream_error", "stream_truncated")
    return is_cut or call.status == 403 or (call.status or 0) >= 500


def _asked_wait_s(call: Call) -> float | None:
    headers, details = call.headers, dicts(as_dict(as_dict(call.body).get("error")).get("details"))
    asked = [(headers.get("retry-after-ms", ""), 0.001), (headers.get("retry-after", ""), 1.0)]
    asked += [(str(detail.get("retryDelay")).removesuffix("s"), 1.0) for detail in details]  # Google's
    for value, unit_s in asked:
        if re.fullmatch(r"\d+(\.\d*)?", value.strip()):
            return float(value) * unit_s
    try:
        return max(0.0, parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time())
    except (KeyError, ValueError):
        return None


def has_answered(call: Call) -> bool:
    """Whether a model was reached. A route that cuts its streams short is faulty, which is a finding, not a refusal."""
    return not call.error or (call.error in ("stream_truncated", "stream_error") and call.content_events > 0)


def is_route_wide(call: Call) -> bool:
    """Whether a failure says more about the route than about the row."""
    return (
        call.error == "connection_failed"
        or call.status in _HINTS
        or refuses_credentials(call)
        or 300 <= (call.status or 0) < 400
    )


def is_refusing(failures: list[Call], was_answering: bool, is_down: bool) -> bool:
    """Whether a route's latest failures, with no success among them, should stop the run."""
    if was_answering:
        return len(failures) >= _OUTAGE_CALLS and (is_down or all(map(is_route_wide, failures[-_OUTAGE_CALLS:])))
    return len(failures) >= TRIAL_CALLS or sum(map(is_route_wide, failures)) >= ROUTE_WIDE_CALLS


def reason(call: Call, text: str) -> str:
    """Why a call failed, in words that are safe to share."""
    if call.error == "connection_failed":
        return f"no connection: {text}."
    if call.error == "function_raised":
        return f"the function raised {text if text.isidentifier() else 'an error'}. Call it yourself to see why."
    if not (call.error or "").startswith("http_"):
        return f"{(call.error or '').replace('_', ' ')}{_stock_words(call, text)}. Check `base_url` and `api`."
    status = call.status or 0
    hint = (
        "capkit follows no redirect: set `base_url` to where it leads."
        if status < 400
        else _HINTS.get(401 if refuses_credentials(call) else status, "")
    )
    return f"HTTP {status} {STATUS_PHRASES.get(status, '')}".strip() + f"{_stock_words(call, text)}. {hint}".rstrip()


def _stock_words(call: Call, text: str) -> str:
    message = re.search(r'"(?:message|detail|error)"\s*:\s*"((?:[^"\\]|\\.)*)', text[:4000])
    words = re.findall(r"[\w-]+", message[1] if message else "" if call.body else text[:200])[:30]
    kept = " ".join(word if word.lower() in _STOCK_WORDS else "…" for word in words)
    kept = re.sub(r"…( …)+", "…", kept)
    return f' ("{kept}")' if kept.strip("…") else ""
