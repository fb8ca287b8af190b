"""Roles, block types and cache markers, under every spelling that the APIs have for them."""

SYSTEM_ROLES = ("system", "developer")
MODEL_ROLES = ("assistant", "model")

IMAGE_TYPES = frozenset({"image", "image_url", "input_image"})
DOCUMENT_TYPES = frozenset({"document", "file", "input_file"})
THINKING_TYPES = ("thinking", "redacted_thinking")
SEALED_TYPES = ("redacted_thinking", "reasoning.encrypted")  # blocks whose `data` is the signature
SIGNED_ID = "__thought__"  # LiteLLM appends Gemini's signature to the tool-call id after this

BLOCK_MARKERS = frozenset({"cache_control", "prompt_cache_breakpoint"})  # keys of the block that they end
MARKERS = BLOCK_MARKERS | {"cachePoint"}  # Converse's is a block of its own
TTLS_S = {"5m": 300, "30m": 1800, "1h": 3600, "12h": 43_200}
