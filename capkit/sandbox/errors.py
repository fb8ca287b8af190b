"""Failures, in each API's own words."""

from typing import Any

Json = dict[str, Any]

# What reading a body of the wrong shape raises. A provider answers all of them with a 400.
MALFORMED = (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError)

_TYPES = {
    400: "invalid_request_error",
    404: "not_found_error",
    429: "rate_limit_error",
    529: "overloaded_error",
}


class Refused(Exception):
    """A request that the stand-in answers with an HTTP error."""

    def __init__(self, message: str, status: int = 400) -> None:
        super().__init__(message)
        self.status = status

    def body(self, api: str) -> Json:
        """The error as that API reports it."""
        return error_body(api, {"type": _TYPES.get(self.status, "api_error"), "message": str(self)})


def error_body(api: str, error: Json) -> Json:
    """A Messages error object in the envelope of any API."""
    if api == "messages":
        return {"type": "error", "error": error}
    return {"error": {**error, "param": None, "code": error.get("type")}}
