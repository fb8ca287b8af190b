"""The clouds' own sign-in. Their libraries find the credentials and renew them; capkit still sends the bytes."""

from collections.abc import Callable
from importlib import import_module
from threading import Lock
from types import ModuleType
from typing import Any

from capkit.config import Route
from capkit.errors import CapkitError

Signer = Callable[[str, dict[str, str], bytes], dict[str, str]]  # from a URL, headers and a body to headers to add

_EXTRAS = {"botocore": "aws", "google": "google", "azure": "azure"}
_ADVICE = {
    "bedrock": "Run `aws sso login` or set AWS_PROFILE",
    "vertex": "Run `gcloud auth application-default login` or set GOOGLE_APPLICATION_CREDENTIALS",
    "azure": "Run `az login` or set the AZURE_ variables of a service principal",
}


def library(module: str) -> ModuleType:
    """Import one of the optional libraries."""
    try:
        return import_module(module)
    except ImportError:
        extra = _EXTRAS[module.partition(".")[0]]
        raise CapkitError(f"A route needs `{module}`. Install capkit with its extra: `capkit[{extra}]`.") from None


class SignIn:
    """A route's credentials. Its methods may block, and may be called from any thread."""

    def __init__(self, route: Route) -> None:
        self._route, self._lock = route, Lock()
        self._signer: Signer | None = None

    def headers(self, url: str, headers: dict[str, str], data: bytes) -> dict[str, str]:
        """What to add to one attempt. A token that is about to expire is renewed first."""
        cloud = self._route.platform or "bedrock"
        try:
            with self._lock:
                self._signer = self._signer or _SIGNERS[cloud](self._route)
                return {name.lower(): value for name, value in self._signer(url, headers, data).items()}
        except CapkitError:
            raise
        except Exception as error:  # its message may hold a secret
            raise CapkitError(f"signing in to {cloud} failed ({type(error).__name__}). {_ADVICE[cloud]}") from None

    def forget(self) -> None:
        """Fetch the credentials afresh for the next attempt, since these were refused."""
        self._signer = None


def _aws(route: Route) -> Signer:
    credentials = library("botocore.session").get_session().get_credentials()
    if credentials is None:
        raise library("botocore.exceptions").NoCredentialsError()

    def sign(url: str, headers: dict[str, str], data: bytes) -> dict[str, str]:
        request = library("botocore.awsrequest").AWSRequest("POST", url, headers, data)
        library("botocore.auth").SigV4Auth(credentials.get_frozen_credentials(), "bedrock", route.region).add_auth(
            request
        )
        return {name: value for name, value in request.headers.items() if name not in headers}

    return sign


def _google(route: Route) -> Signer:
    transport = library("google.auth.transport.requests").Request()
    credentials, _ = library("google.auth").default(["https://www.googleapis.com/auth/cloud-platform"], transport)

    def sign(*_: Any) -> dict[str, str]:
        if not credentials.valid:
            credentials.refresh(transport)
        credentials.apply(headers := dict[str, str]())
        return headers

    return sign


def _azure(route: Route) -> Signer:
    identity = library("azure.identity")
    # Each is the scope that the SDK for that API documents.
    audience = "ai" if route.api == "messages" else "cognitiveservices"
    token = identity.get_bearer_token_provider(
        identity.DefaultAzureCredential(), f"https://{audience}.azure.com/.default"
    )
    return lambda *_: {"authorization": f"Bearer {token()}"}


_SIGNERS = {"bedrock": _aws, "vertex": _google, "azure": _azure}
