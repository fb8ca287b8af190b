"""A day's log of a company that calls four providers, each in its own API and at its own address."""

START_S = 1_798_761_600

CLAUDE, GPT, GEMINI, BEDROCK = "claude-sonnet-4-6", "gpt-5.4", "gemini-2.5-flash", "us.anthropic.claude-sonnet-4-6"
WORKLOADS = {CLAUDE: "support", GPT: "search", GEMINI: "triage", BEDROCK: "claims"}
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}


def logged_call(model, number):
    """The URL and the body of one call. Every other one is streamed."""
    rules, question, stream = (
        f"Rules of {WORKLOADS[model]}. " + "Be kind and exact. " * 800,
        f"Case {number}?",
        number % 2,
    )
    flag = {"stream": True} if stream else {}
    if model == CLAUDE:
        system = [{"type": "text", "text": rules, "cache_control": {"type": "ephemeral"}}]
        body = {
            "model": model,
            "max_tokens": 300,
            "system": system,
            "messages": [{"role": "user", "content": question}],
        }
        return "https://api.anthropic.com/v1/messages", body | flag
    if model == GPT:
        turns = [{"role": "system", "content": rules}, {"role": "user", "content": question}]
        usage = {"stream_options": {"include_usage": True}} if stream else {}
        body = {"model": model, "max_completion_tokens": 300, "messages": turns}
        return "https://api.openai.com/v1/chat/completions", body | flag | usage
    if model == GEMINI:
        body = {
            "systemInstruction": {"parts": [{"text": rules}]},
            "contents": [{"role": "user", "parts": [{"text": question}]}],
            "tools": [{"functionDeclarations": [{"name": "find", "description": "Finds.", "parameters": SCHEMA}]}],
            "generationConfig": {"maxOutputTokens": 300},
        }
        method = "streamGenerateContent?alt=sse" if stream else "generateContent"
        return f"https://generativelanguage.googleapis.com/v1beta/models/{model}:{method}", body
    body = {
        "system": [{"text": rules}, {"cachePoint": {"type": "default"}}],
        "messages": [{"role": "user", "content": [{"text": question}]}],
        "toolConfig": {"tools": [{"toolSpec": {"name": "find", "inputSchema": {"json": SCHEMA}}}]},
        "inferenceConfig": {"maxTokens": 300},
    }
    return f"https://bedrock-runtime.us-east-1.amazonaws.com/model/{model}/converse{'-stream' * stream}", body


def company_log(calls_each=720):
    for number in range(calls_each):
        for model, workload in WORKLOADS.items():
            url, body = logged_call(model, number)
            yield {
                "timestamp": START_S + number * 86_400 / calls_each,
                "workload": workload,
                "url": url,
                "request": body,
            }
