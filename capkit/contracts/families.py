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
    "MiniMax": "minimax abab",
    "StepFun": "stepfun step",
    "MiMo": "mimo xiaomi",
    "Llama": "llama meta",
    "Grok": "grok xai",
    "Mistral": "mistral mixtral ministral magistral codestral devstral",
}
_BY_WORD = {word: family for family, words in _FAMILIES.items() for word in words.split()}


def family_of(name: str) -> str:
    """The family of a model, or the usual spelling of a family or maker."""
    words = re.findall(r"[a-z]+", model_name(name)) or [name]
    known = [word for at, word in enumerate(words) if word in _BY_WORD and (at == 0 or len(word) > 1)]
    return _BY_WORD[known[0]] if known else words[0].capitalize()
