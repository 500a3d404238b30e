"""Short ways to write chats, and to read back which of their tokens have loss."""

import itertools

from jaxdata import tokens
from tests.tiny_tokenizer import CHATML, read_corpus, tiny_tokenizer

CALLS = (
    "{% for c in m.tool_calls %}{{ c.function.name }}"
    "{{ c.function.arguments | tojson }}{% endfor %}"
)
WITH_TOOLS = "{{ tools | tojson if tools }}" + CHATML.replace(
    "{{ m.content }}", "{{ m.reasoning_content }}{{ m.content }}" + CALLS
)


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def call(name, /, **arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def tool(name, /, **types):
    properties = {key: {"type": each, "description": "It."} for key, each in types.items()}
    schema = {"type": "object", "properties": properties}
    return {
        "type": "function",
        "function": {"name": name, "description": "Do.", "parameters": schema},
    }


def bracketed(tokenizer, ids, mask):
    runs = itertools.groupby(zip(ids, mask, strict=True), lambda each: each[1])
    return "".join(
        ("«{}»" if counts else "{}").format(tokenizer.decode([id for id, _ in run]))
        for counts, run in runs
    )


def trained_on(folder, data, tokenizer=None, **options):
    """Each document's text, with «guillemets» around what has loss."""
    tokenizer = tokenizer or tiny_tokenizer(template=WITH_TOOLS)
    tokens.tokenize(data, folder, tokenizer, **options)
    return [bracketed(tokenizer, *each) for each in read_corpus(folder)]


def chatml(*turns):
    """From `role text`, where the text of a turn with loss starts with a star."""
    split = (turn.split(" ", 1) for turn in turns)
    return "<bos>" + "".join(
        f"<start>{role}\n" + (f"«{text[1:]}<end>»\n" if text[0] == "*" else f"{text}<end>\n")
        for role, text in split
    )
