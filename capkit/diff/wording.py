"""Say where a leaf is and what it holds, without a word of the user's."""

import re
from functools import cache, cached_property

from msgspec import Struct

from capkit.apis.answers import ENDINGS
from capkit.apis.corpus import vocabulary
from capkit.apis.corpus.keyed import KEYS
from capkit.apis.correspondences import ENUMERATIONS, FIELD_NAMES
from capkit.apis.leaves import Leaf
from capkit.apis.usage import PROBLEMS
from capkit.diff.private_keys import is_content
from capkit.diff.shapes import shown_key

_SAFE_VALUES = ENUMERATIONS | {*ENDINGS.values(), *PROBLEMS}
_BETA_FLAG = re.compile(r"[a-z0-9-]{3,50}-20\d\d-\d\d-\d\d")
_KIND = re.compile(r"[a-z][a-z0-9_.]{0,50}")
_USERS_MAPS = frozenset({"metadata", "requestMetadata", "labels", "variables", "chat_template_kwargs"})  # of any keys
_UNSHOWN = ("text", "thinking", "stop", "marker", "result_id", "parallel")  # content, or of no use to a reader


class Wording(Struct, frozen=True, dict=True):
    """For one call, between these APIs."""

    apis: tuple[str, str]
    private: list[Leaf] | None  # the leaves that hold the user's words, if there are any

    @cached_property
    def _text(self) -> str:
        said = (str(leaf.value) for leaf in self.private or ())
        return f" {' '.join(re.findall(r'[a-z0-9]+', ' '.join(said).lower()))} "

    def where(self, leaf: Leaf) -> tuple[str, str]:
        """A leaf's field and its path. A key that may be content is a star, as is any below an unknown one."""
        kinds = re.findall(r"\[([^\]]*)\]", leaf.place)
        kinds = kinds if len(kinds) == sum(type(key) is int for key in leaf.keys) else []
        field, path, hidden = "", "root", False
        for key in leaf.keys:
            if isinstance(key, int):
                kind = kinds.pop(0) if kinds else ""
                field, path = f"{field}[{kind if _KIND.fullmatch(kind) and not hidden else ''}]", f"{path}[{key}]"
                continue
            is_known, shown = key in _known_keys(self.apis), shown_key(key)
            is_said = self.private and not is_known and is_content(key, [self._text], False)
            if is_said or (hidden and key != "user_id"):
                shown = "*"
            hidden = bool(self.private) and (hidden or not is_known or key in _USERS_MAPS)
            field, path = f"{field}.{shown}", f"{path}['{shown}']"
        return field[1:], path

    def values(self, leaves: list[Leaf]) -> str:
        """Such as `high -> low`, if each is nobody's text."""
        shown = [self._value(leaf) for leaf in leaves]
        return " -> ".join(shown) if all(shown) else ""

    def _value(self, leaf: Leaf) -> str:
        value = leaf.value
        if leaf.name in _UNSHOWN or isinstance(value, dict | list):
            return ""
        if isinstance(value, str):
            return value if value in _SAFE_VALUES or (leaf.name == "beta" and _BETA_FLAG.fullmatch(value)) else ""
        if self.private and (
            not _USERS_MAPS.isdisjoint(leaf.keys)
            or leaf.keys[-1] == "seed"
            or leaf.keys[-1] not in _known_keys(self.apis)
        ):
            return ""  # a number may be an id
        return f"{value:,}" if type(value) is int else str(value)


@cache
def _known_keys(apis: tuple[str, str]) -> frozenset[str]:
    spellings = [keys for api in apis for keys in vocabulary(api, "request")[1] | vocabulary(api, "answer")[1]]
    return FIELD_NAMES | KEYS | {key for keys in spellings for key in keys.split(".")} | {"headers", "anthropic-beta"}
