"""Read the official SDKs' types in the form of capkit/apis/types/. Run this file to write them there afresh."""

import collections.abc
import json
from pathlib import Path
from typing import Literal, Required, get_args, get_origin

import pydantic
from typing_extensions import get_type_hints, is_typeddict

FOLDER = Path(__file__).parents[1] / "capkit" / "apis" / "types"
SCALARS = {str: "string", int: "integer", float: "number", bool: "boolean", object: "any"}
LISTS = (list, collections.abc.Iterable, collections.abc.Sequence)
ECHOED = ("instructions", "tools", "tool_choice", "text", "prompt", "reasoning")  # by Responses, from the request


def roots():
    """Each API's request and answer. Anthropic's beta types hold all that its others do."""
    from anthropic.types.beta import BetaMessage, message_create_params
    from openai.types.chat import ChatCompletion, completion_create_params
    from openai.types.responses import Response, response_create_params

    return {
        "messages": {"request": message_create_params.MessageCreateParamsBase, "answer": BetaMessage},
        "chat": {"request": completion_create_params.CompletionCreateParamsBase, "answer": ChatCompletion},
        "responses": {"request": response_create_params.ResponseCreateParamsBase, "answer": Response},
    }


def fields_of(record):
    """Each field's name on the wire, its annotation, and whether it is required."""
    if is_typeddict(record):
        hints = get_type_hints(record, include_extras=True)
        return [(name.rstrip("_"), hint, get_origin(hint) is Required) for name, hint in hints.items()]
    record.model_rebuild()
    fields = [(one.alias or name, one.annotation, one.is_required()) for name, one in record.model_fields.items()]
    return [field for field in fields if record.__name__ != "Response" or field[0] not in ECHOED]


def table_of(root):
    """Every record that can be reached from the root, which comes first."""
    names, table = {}, {}

    def options(hint):
        origin, arguments = get_origin(hint), get_args(hint)
        if hint in (str, int, float, bool, object):
            return [SCALARS[hint]]
        if origin is Literal:
            return [f"={value}" if isinstance(value, str) else SCALARS[type(value)] for value in arguments]
        if origin in LISTS or getattr(origin, "__name__", "") == "SequenceNotStr":
            return [options(arguments[0])]
        if origin in (dict, collections.abc.Mapping):
            return ["object"]
        if is_typeddict(hint) or (isinstance(hint, type) and issubclass(hint, pydantic.BaseModel)):
            is_answer_type = is_typeddict(root) and not is_typeddict(hint)  # the SDK also takes its own answers back
            return [] if is_answer_type else [record(hint)]
        inner = [hint.__value__] if hasattr(hint, "__value__") else arguments
        every = [option for argument in inner for option in options(argument)]
        return [option for at, option in enumerate(every) if option not in every[:at]]

    def record(hint):
        if hint not in names:
            name = hint.__name__.removeprefix("Beta").removesuffix("Param")
            while name in table:
                name += "_"
            names[hint], table[name] = name, {}
            for field, annotation, required in fields_of(hint):
                own = options(annotation) or ["any"]
                if field == "model":  # a list of names that is out of date within weeks
                    own = ["string"]
                table[name][field + "!" * required] = own
        return names[hint]

    record(root)
    return table


def write():
    for api, sides in roots().items():
        parts = []
        for side, root in sides.items():
            lines = [f'"{name}":{json.dumps(own, separators=(",", ":"))}' for name, own in table_of(root).items()]
            parts.append(f'"{side}":{{\n' + ",\n".join(lines) + "\n}")
        (FOLDER / f"{api}.json").write_text("{\n" + ",\n".join(parts) + "\n}\n", encoding="utf-8")


if __name__ == "__main__":
    write()
