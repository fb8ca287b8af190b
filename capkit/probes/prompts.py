"""The probes' requests: plain questions that a real model can answer, and that hold nothing of the user's.

The prompts that the replay's follow-up calls use too are in `cache/follow_ups.py`. A function that takes `tokens`
makes a prefix comfortably longer than that.
"""

from capkit.apis import compose
from capkit.apis.compose import MARKED, request, text, tool, turn
from capkit.apis.values import Body
from capkit.cache.follow_ups import echo, handbook, marked_prompt

CODE_WORDS = ("marzipan", "tundra", "walrus")
UNITS = ["celsius", "fahrenheit"]
WEATHER = "get_weather"
SHORT_LIMIT = 16
STOP_NUMBER = 17
CITY_SCHEMA: Body = {
    "type": "object",
    "properties": {"town": {"type": "string"}, "country": {"type": "string"}},
    "required": ["town", "country"],
    "additionalProperties": False,
}
_WEATHER_SCHEMA: Body = {
    "type": "object",
    "properties": {"unit": {"type": "string", "enum": UNITS}, "city": {"type": "string"}},
    "required": ["unit", "city"],
    "additionalProperties": False,
}
# Properties out of alphabetical order, bounds, a pattern and a reference: what converters tend to drop.
_BOOKING_SCHEMA: Body = {
    "type": "object",
    "properties": {
        "reason": {"type": "string", "description": "Why, in a sentence.", "minLength": 2, "maxLength": 200},
        "nights": {"type": "integer", "minimum": 1, "maximum": 14},
        "code": {"type": "string", "pattern": "^[A-Z]{3}$"},
        "arrival": {"type": "string", "format": "date"},
        "beds": {"type": "array", "items": {"$ref": "#/$defs/bed"}, "minItems": 1},
    },
    "required": ["reason", "nights"],
    "$defs": {"bed": {"type": "string", "enum": ["single", "double"]}},
}
_PIXEL_PNG = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAAAAAA6fptVAAAACklEQVR4nGNgAAAAAgABSK+kcQAAAABJRU5ErkJggg=="


def ask(question: str, limit: int | None = 64) -> Body:
    """A request with one question."""
    return request(turn("user", question), limit=limit)


def counting(last: int, limit: int | None) -> Body:
    """A request whose answer has a known length."""
    return ask(f"Count from 1 to {last}. Write every number, with spaces between them, and nothing else.", limit)


def scripted(word: str) -> Body:
    """A harmless request that tells the recording upstream what to do."""
    return ask(f"Write 40 words about a harbour. SANDBOX:{word}", 128)


def open_question(step: int = 0) -> Body:
    """A question that no model answers twice in the same words."""
    return ask(f"Write {80 + step} words about a harbour.", 256)


def after_tool(result: Body, step: int = 0) -> Body:
    """A conversation that goes on after a tool has answered."""
    call = compose.tool_call(WEATHER, {"unit": UNITS[0], "city": "Oslo"})
    turns = [turn("user", "Is it cold in Oslo?"), turn("assistant", call), turn("user", result)]
    return request(*turns, turn("assistant", "Noted."), turn("user", echo(step)), tools=[weather_tool()])


def marked_before_change(tokens: int, step: int) -> Body:
    """A marker between a stable block and one that changes on each call."""
    system = [text(handbook(tokens)) | MARKED, text(handbook(tokens / 8, step + 1))]
    return request(turn("user", echo(step)), system=system)


def reminded(tokens: int, step: int, reminder: bool = True) -> Body:
    """A stable, marked history, then a system message that changes on each call."""
    history = marked_prompt("messages", tokens, step)["messages"]
    last = [turn("system", f"Reminder {step}: the depot closes early today.")] if reminder else []
    return request(*history, *last, system=[text("You help at a depot.")])


def every_kind_of_text() -> Body:
    """Several system blocks, turns and tools, each in words of its own."""
    turns = [turn(role, f"Note {n}.", f"Remark {n}.") for n, role in enumerate(("user", "assistant") * 3)]
    system = [text("You help at a depot."), text("Keep answers short.")]
    return request(*turns, turn("user", echo()), system=system, tools=[weather_tool(), booking_tool()])


def weather_tool(closed: bool = True) -> Body:
    """A small tool. Strict mode refuses its schema unless it is `closed` to other properties."""
    return tool(WEATHER, "Get the weather in one city.", _WEATHER_SCHEMA | {"additionalProperties": not closed})


def booking_tool(name: str = "book_room") -> Body:
    """A tool with many constraints."""
    return tool(name, "Book a room.", _BOOKING_SCHEMA | {"additionalProperties": False})


def with_tools(question: str, *tools: Body, limit: int = 512) -> Body:
    """A question with tools, by default the weather's."""
    return request(turn("user", question), tools=tools or [weather_tool()], limit=limit)


def many_tools(step: int) -> Body:
    """Tools that are not in alphabetical order."""
    return with_tools(echo(step), *map(booking_tool, ("rent", "book", "swap", "hold", "move", "drop")))


def two_cities(step: int = 0) -> Body:
    """A question that takes two tool calls."""
    cities = ("Oslo and Lima", "Turin and Quito", "Perth and Accra", "Kyoto and Dakar")[step]
    return with_tools(f"In parallel and in celsius, call {WEATHER} for {cities}.")


def against_schema(city: str, weather: Body) -> Body:
    """An instruction that the model can follow only if the tool is not strict."""
    return with_tools(f"Call {WEATHER} for {city} and set unit to kelvin.", weather) | compose.force_tool(WEATHER)


def thinking_tool_turn(setting: Body, script: str = "") -> Body:
    """A turn in which a model reasons and then calls a tool."""
    question = f"Think hard about which unit Norwegians use. Then call {WEATHER} for Oslo."
    return with_tools(f"{question} SANDBOX:{script}" if script else question, limit=2048) | setting


def puzzle(step: int, limit: int = 4096) -> Body:
    """A question that is worth reasoning about."""
    return ask(f"What is {48_731 + step} * 92617 + 7919? Give the number only.", limit)


def reasoned_puzzle() -> Body:
    """A request whose output is mostly reasoning."""
    return puzzle(1, 2048) | compose.think(1024)


def planted_word(step: int, cited: bool = False) -> Body:
    """A question that only the document can answer."""
    words = f"The code word is {CODE_WORDS[step]}. {handbook(200)}"
    return request(turn("user", compose.document(words, cited=cited), "What is the code word?"), limit=256)


def with_pdf() -> Body:
    """A request with an empty PDF, which only the recording upstream will take."""
    return request(turn("user", compose.attachment("application/pdf", "JVBERi0xLjQKJSVFT0YK"), echo()))


def with_image() -> Body:
    """A request with a picture of one pixel."""
    return request(turn("user", compose.attachment("image/png", _PIXEL_PNG), echo()))


def city_as_json(step: int) -> Body:
    """A question that gets prose unless the schema arrives."""
    return ask(f"Name a town on the river {('Rhine', 'Nile', 'Ebro')[step]}.", 256) | compose.answer_as(CITY_SCHEMA)
