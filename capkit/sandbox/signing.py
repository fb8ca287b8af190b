"""Signatures on thinking blocks. They are a checksum, not a secret: any sandbox accepts any other's."""

import base64
import hashlib

from capkit.sandbox.errors import Json, Refused

OPENING = "Let me work through this step by step."
_PREFIX = "EsBx"
_SALT_CHARS = 12


def _digest(text: str) -> str:
    return base64.b64encode(hashlib.blake2s(text.encode(), digest_size=30).digest()).decode()


def sign(text: str, salt: str) -> str:
    """A signature over a text, different for every salt."""
    signed = _PREFIX + _digest(salt)[:_SALT_CHARS] + _digest(text)
    return signed + _digest(signed)


def check_block(block: Json, where: str) -> None:
    """Refuse a thinking block that is unsigned, or that a sandbox wrote and someone then edited.

    A real provider's signature cannot be checked here, so it passes and recorded conversations can be replayed.
    """
    field = "signature" if block["type"] == "thinking" else "data"
    signature, text = block.get(field), block.get("thinking", "")
    if not signature:
        raise Refused(f"{where}.{block['type']}.{field}: Field required")
    if not (signature.startswith(_PREFIX) or text.startswith(OPENING)):
        return
    signed, seal = signature[:-40], signature[-40:]
    # Empty text is what `display: "omitted"` returns, so it goes with any intact signature.
    if seal != _digest(signed) or (text and not signed.endswith(_digest(text))):
        raise Refused(f"{where}: Invalid `{field}` in `{block['type']}` block")
