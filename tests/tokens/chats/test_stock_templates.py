"""Every template that trl ships. Its training variants, which mark the answers, are the oracle."""

import datetime
import importlib.util
import pathlib
import re
import warnings

import pytest

from jaxdata import DataError
from tests.tiny_tokenizer import tiny_tokenizer
from tests.tokens.chats.helpers import bracketed, call, say, tool, trained_on

if not (TRL := importlib.util.find_spec("trl")):
    pytest.skip("trl is not installed", allow_module_level=True)

FOLDER = pathlib.Path(TRL.origin).with_name("chat_templates")
QUICK = {
    *("qwen3", "gptoss", "gemma4", "glm4moe", "nemotron_3_nano", "olmo3_instruct", "cohere2"),
    *("deepseekv3", "llama3_1", "idefics3", "mistral_large_4", "laguna", "phi3_training"),
}
NAMES = [
    pytest.param(path.stem, marks=() if path.stem in QUICK else pytest.mark.long)
    for path in sorted(FOLDER.glob("*.jinja"))
]
ASK, AGAIN = say("user", "ASKED1"), say("user", "ASKED2")
CHATS = {
    "two turns": [ASK, say("assistant", "SAID1"), AGAIN, say("assistant", "SAID2")],
    "reasoning": [
        ASK,
        say("assistant", "SAID1", reasoning_content="THOUGHT1"),
        AGAIN,
        say("assistant", "SAID2", reasoning_content="THOUGHT2"),
    ],
    "tool round": [
        ASK,
        say("assistant", "", tool_calls=[call("fly", to="SAID1")]),
        say("tool", "ASKED2"),
        say("assistant", "SAID2"),
    ],
}
DAY = datetime.date(2025, 1, 1)
TOKEN = r"<[^<>\s'\"{}]+>|\[/?[A-Z_]+\]"


def tokenizer_for(source):
    tokenizer = tiny_tokenizer(template=source)
    tokenizer.add_tokens(sorted(set(re.findall(TOKEN, source))))
    return tokenizer


def by_transformers(tokenizer, source, chat, tools):
    """None if the template does not print the chat, with its contents as text or as parts."""
    parts = [each | {"content": [{"type": "text", "text": each["content"]}]} for each in chat]
    source = re.sub(
        r"strftime_now\((.*?)\)", lambda call: repr(DAY.strftime(call[1][1:-1])), source
    )
    for messages in (chat, parts):
        try:
            result = tokenizer.apply_chat_template(
                messages, tools, chat_template=source, return_assistant_tokens_mask=True
            )
        except Exception:
            continue
        text = bracketed(tokenizer, result["input_ids"], result["assistant_masks"])
        if all(each in text for each in ("ASKED1", "ASKED2", "SAID1", "SAID2")):
            return text
    return None


def bare(text):
    return re.sub("[«»]", "", text)


def spoken(text):
    """Less what the training variants add after a turn has stopped, and empty thoughts."""
    text = re.sub(r"(?<=<\|end\|>)\s*<eos>»", "»", text)
    return [re.sub(r"</?think>|\s", "", each) for each in re.findall("«(.*?)»", text, re.DOTALL)]


def thoughts(text):
    return re.findall(r"THOUGHT\d", "".join(spoken(text)))


@pytest.mark.parametrize("name", NAMES)
def test_template(tmp_path, name):
    source = (FOLDER / f"{name}.jinja").read_text(encoding="utf-8")
    variant = FOLDER / f"{name.removesuffix('_training')}_training.jinja"
    marked = variant.read_text(encoding="utf-8") if variant.exists() else None
    tokenizer = tokenizer_for(source + (marked or ""))
    tokenizer.chat_template = source
    for kind, chat in CHATS.items():
        tools = [tool("fly", to="string")] if kind == "tool round" else None
        stock = by_transformers(tokenizer, source, chat, tools)
        oracle = marked and by_transformers(tokenizer, marked, chat, tools)
        try:
            (text,) = tokenized(tmp_path / kind, {"messages": chat, "tools": tools}, tokenizer)
        except DataError as error:
            if tools and not stock and "tool_calls" in str(error):
                continue
            raise
        said = "".join(spoken(text))
        assert re.findall(r"SAID\d|ASKED\d", said) == ["SAID1", "SAID2"]
        assert thoughts(text) == re.findall(r"THOUGHT\d", text) or marked == source
        assert all(re.search(f"({TOKEN})$", each) for each in spoken(text))
        if stock and "'text': '" not in stock:
            assert bare(text).removesuffix("<|user|>") == bare(stock).removesuffix("<|user|>")
        # Some variants keep thoughts that the stock template drops, or give them no loss.
        if oracle and thoughts(oracle) == thoughts(text):
            ending = "<|im_end|>" if name.startswith("olmo3_instruct") else "<eos>"
            assert spoken(text.replace("<eos>", ending)) == spoken(oracle.replace("<eos>", ending))


def tokenized(folder, record, tokenizer):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*leaves out all or some of the (reasoning|record's)")
        return trained_on(folder, [record], tokenizer)
