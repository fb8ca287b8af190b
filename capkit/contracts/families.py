"""Which family a model belongs to, from its name."""

import re

from capkit.apis.caching import model_name

# A maker's name stands for its family. Any other family is the first word of the model's name.
_FAMILIES = {
    "Claude": "claude anthropic opus sonnet haiku",
    "GPT": "gpt openai chatgpt o",
    "Gemini": "gemini google",
    "DeepSeek": "deepseek",
    "GLM": "glm zhipu",
    "Kimi": "kimi moonshot",
    "Qwen": "qwen qwq alibaba",
    "ERNIE": "ernie baidu",
    "MiniMax": "minimax",
    "Doubao": "doubao bytedance",
    "StepFun": "stepfun step",
    "MiMo": "mimo xiaomi",
    "Llama": "llama meta",
    "Grok": "grok xai",
    "Mistral": "mistral mixtral ministral magistral codestral devstral",
}
_BY_WORD = {word: family for family, words in _FAMILIES.items() for word in words.split()}


def listed_family(name: str) -> str | None:
    """The well-known family that a model, a family or a maker names."""
    words = re.findall(r"[a-z]+", model_name(name))
    return next((_BY_WORD[word] for at, word in enumerate(words) if word in _BY_WORD and (not at or word != "o")), None)


def family_of(name: str) -> str:
    """The family of any model."""
    return listed_family(name) or [*re.findall(r"[a-z]+", model_name(name)), name][0].capitalize()
