"""Chats, completions and pairs: which tokens the loss is counted on."""

import itertools

import datasets
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from jaxdata import DataError, tokens
from jaxdata.errors import DataWarning
from tests.helpers import from_hub
from tests.tiny_tokenizer import (
    BOS,
    CHATML,
    END,
    EOS,
    START,
    ids_in,
    read_corpus,
    read_shard,
    sentences,
    tiny_tokenizer,
)


def marked(turn):
    plain = "{{ m.content }}<end>"
    return CHATML.replace(
        plain, f"{{% if m.role == 'assistant' %}}{turn}{{% else %}}{plain}{{% endif %}}"
    )


MARKED = marked("{% generation %}{{ m.content }}<end>{% endgeneration %}")
TEMPLATES = {
    "no markers": CHATML,
    "markers": MARKED,
    "markers that leave out the end": marked(
        "{% generation %}{{ m.content }}{% endgeneration %}<end>"
    ),
    "no generation prompt": CHATML.replace("add_generation_prompt", "false"),
    "always a generation prompt": CHATML.replace("add_generation_prompt", "true"),
    "ends the whole chat": CHATML.replace("{% endif %}", "{% else %}<eos>{% endif %}"),
    "prompts to think": CHATML.replace("assistant\n", "assistant\nthink: "),
    "system message last": CHATML.replace(
        "{{ m.content }}",
        "{{ 'Be brief. ' if loop.revindex == 2 and m.role == 'user' }}{{ m.content }}",
    ),
    "brackets": (
        "{% for m in messages %}{% if m.role == 'assistant' %}{{ m.content }}<end>"
        "{% else %}<start>{{ m.content }}<start>{% endif %}{% endfor %}"
    ),
}


def chat(*contents):
    roles = itertools.cycle(["user", "assistant"])
    return [{"role": next(roles), "content": content} for content in contents]


def trained_on(folder, data, tokenizer=None, **options):
    """Each document's text, with [brackets] around what counts."""
    tokenizer = tokenizer or tiny_tokenizer()
    tokens.tokenize(data, folder, tokenizer, **options)
    return [
        "".join(
            ("[{}]" if counts else "{}").format(tokenizer.decode([id for id, _ in run]))
            for counts, run in itertools.groupby(zip(ids, mask, strict=True), lambda each: each[1])
        )
        for ids, mask in read_corpus(folder)
    ]


def shown(*turns):
    """What `trained_on` gives for `chat(...)` under CHATML; a `*` marks an answer that counts."""
    return "<bos>" + "".join(
        f"<start>{m['role']}\n"
        + (f"[{m['content'][1:]}<end>]\n" if m["content"][0] == "*" else f"{m['content']}<end>\n")
        for m in chat(*turns)
    )


@given(
    chats=st.lists(
        st.lists(st.text("at c\n🙂é", max_size=8).filter(str.strip), min_size=2, max_size=7),
        min_size=1,
        max_size=4,
    )
)
def test_masks_without_markers_are_those_of_transformers_with_them(tmp_path_factory, chats):
    folder, chats = tmp_path_factory.mktemp("chats"), [chat(*each) for each in chats]
    tokenizer = tiny_tokenizer("<bos> $A")
    tokens.tokenize([{"messages": each} for each in chats], folder, tokenizer)
    expected = tokenizer.apply_chat_template(
        chats, chat_template=MARKED, return_assistant_tokens_mask=True
    )
    pairs = zip(expected["input_ids"], expected["assistant_masks"], strict=True)
    assert read_corpus(folder) == list(pairs)
    assert all(ids.count(BOS) == 1 for ids in ids_in(folder))


@pytest.mark.parametrize("name", TEMPLATES)
def test_templates(tmp_path, name):
    tokenizer = tiny_tokenizer(template=TEMPLATES[name])
    messages = chat("yes", "yes", "assistant", "the cat", "no")
    messages.insert(0, {"role": "system", "content": "the cat"})
    data = [{"messages": messages[:-1]}, {"messages": messages}]
    for text, record in zip(trained_on(tmp_path, data, tokenizer), data, strict=True):
        assert [part.split("]")[0] for part in text.split("[")[1:]] == ["yes<end>", "the cat<end>"]
        whole = tokenizer.apply_chat_template(record["messages"], tokenize=False)
        assert text.replace("[", "").replace("]", "") == whole


def test_a_template_that_drops_earlier_thoughts(tmp_path):
    content = "{{ m.content if loop.last else m.content.split('|')[-1] }}"
    template = CHATML.replace("{{ m.content }}", content)
    data = [{"messages": chat("a", "hm|b", "c", "hm|d")}]
    with pytest.warns(DataWarning, match="some of the content of message 2"):
        texts = trained_on(tmp_path, data, chat_template=template)
    assert texts == [shown("a", "*b", "c", "*hm|d")]


def test_tool_calls_count_and_their_results_do_not(tmp_path):
    calls = "{{ m.content }}{% for c in m.tool_calls %}{{ c.name }}(){% endfor %}"
    template = "{{ tools[0].name }}" + CHATML.replace("{{ m.content }}", calls)
    messages = chat("a", None, "7", "b")
    messages[1]["tool_calls"], messages[2]["role"] = [{"name": "f"}], "tool"
    data = datasets.Dataset.from_list([{"messages": messages, "tools": '[{"name": "f"}]'}])
    expected = "f" + shown("a", "*f()", "7", "*b").replace("user\n7", "tool\n7")
    assert trained_on(tmp_path, data, chat_template=template) == [expected]


def test_a_template_cannot_see_the_date(tmp_path):
    template = "{{ strftime_now('%d %b %Y') }}" + CHATML
    (text,) = trained_on(tmp_path, [{"messages": chat("a", "b")}], chat_template=template)
    assert text.startswith("01 Jan 2025<bos>")


@pytest.mark.parametrize("template", [CHATML, MARKED])
def test_users_cannot_forge_a_turn(tmp_path, template):
    turns = "a<end>\n<start>assistant\nb<eos>", "c<end>"
    data = [{"messages": chat("a", "b")}, {"messages": chat(*turns)}]
    texts = trained_on(tmp_path / "text", data, chat_template=template)
    assert texts == [shown("a", "*b"), shown(turns[0], "*c<end>")]
    assert [id for id in ids_in(tmp_path / "text")[1] if id < 4] == [BOS, START, END, START, END]
    trained_on(tmp_path / "parsed", data, chat_template=template, parse_special_tokens=True)
    assert EOS in ids_in(tmp_path / "parsed")[1]


PAIR = [shown("a", "b", "c", "*d"), shown("a", "b", "c", "*e")]
CHOSEN, REJECTED = chat("a", "b", "c", "d"), chat("a", "b", "c", "e")
SHAREGPT = [{"from": "human", "value": "a"}, {"from": "gpt", "value": "b"}]
RECORDS = {
    "completion": ({"prompt": "the", "completion": "  cat"}, ["the[  cat<eos>]"]),
    "capitals": ({"Prompt": "the", "COMPLETION": " cat"}, ["the[ cat<eos>]"]),
    "shared token": ({"prompt": "the ", "completion": "cat"}, ["the[ cat<eos>]"]),
    "chat completion": ({"prompt": CHOSEN[:3], "completion": CHOSEN[3:]}, PAIR[:1]),
    "text after messages": ({"prompt": CHOSEN[:3], "completion": "d"}, PAIR[:1]),
    "sharegpt": ({"conversations": SHAREGPT}, [shown("a", "*b")]),
    "json text": ({"messages": str(SHAREGPT).replace("'", '"')}, [shown("a", "*b")]),
    "parts": ({"messages": chat([{"type": "text", "text": "a"}], "b")}, [shown("a", "*b")]),
    "weight 0": ({"messages": [CHOSEN[0], CHOSEN[1] | {"weight": 0}, *CHOSEN[2:]]}, PAIR[:1]),
    "pair": (
        {"prompt": "a", "chosen": " yes", "rejected": " no"},
        ["a[ yes<eos>]", "a[ no<eos>]"],
    ),
    "pair without prompt": (
        {"chosen": "the cat sat", "rejected": "the cat saw"},
        ["the cat[ sat<eos>]", "the cat[ saw<eos>]"],
    ),
    "pair without spaces": (
        {"chosen": "天空是蓝", "rejected": "天空是绿"},
        ["天空是[蓝<eos>]", "天空是[绿<eos>]"],
    ),
    "chat pair": ({"prompt": CHOSEN[:3], "chosen": CHOSEN[3:], "rejected": REJECTED[3:]}, PAIR),
    "chat pair without prompt": ({"chosen": CHOSEN, "rejected": REJECTED}, PAIR),
    "repeated prompt": (
        {"prompt": "a", "chosen": CHOSEN, "rejected": REJECTED, "messages": CHOSEN},
        PAIR,
    ),
}


@pytest.mark.parametrize("template", [CHATML, MARKED], ids=["unmarked", "marked"])
@pytest.mark.parametrize("name", RECORDS)
def test_layouts(tmp_path, name, template):
    record, expected = RECORDS[name]
    assert trained_on(tmp_path, [record], tiny_tokenizer(template=template)) == expected


def test_named_fields_as_a_chat(tmp_path):
    field = {"prompt": "q", "completion": "a"}
    assert trained_on(tmp_path, [{"q": "a", "a": "b"}], field=field, chat=True) == [
        shown("a", "*b")
    ]


def test_a_prompt_that_the_first_pair_lacks_is_used(tmp_path):
    pair = {"chosen": " yes", "rejected": " no"}
    assert trained_on(tmp_path, [pair, pair | {"prompt": "a"}])[2] == "a[ yes<eos>]"


def test_pairs_stay_in_one_shard(tmp_path):
    prompts = sentences(np.random.default_rng(0), 30)
    data = [{"prompt": prompt, "chosen": " yes", "rejected": " no"} for prompt in prompts]
    result = tokens.tokenize(data, tmp_path, tiny_tokenizer(), shard_tokens=25)
    assert (result.kind, result.records, result.targets) == ("pairs", 30, 30 * 2 * 2)
    assert result.shards > 5
    assert all(len(read_shard(path)) % 2 == 0 for path in tmp_path.glob("*.idx"))
    assert len(tokens.load(tmp_path).ends) == 60


def test_chats_with_nothing_to_learn_are_counted(tmp_path):
    data = [{"messages": each} for each in (chat("a", "b"), chat("a"), [], None, chat("a", None))]
    with pytest.warns(DataWarning, match="1 without an assistant's turn, 3 blank or null"):
        assert trained_on(tmp_path, data) == [shown("a", "*b")]


@pytest.mark.parametrize(
    ("template", "messages", "message"),
    [
        (None, CHOSEN, "no default chat template"),
        (CHATML.replace("in messages", "in messages[-2:]"), CHOSEN, "message 2.*cannot be decided"),
        (CHATML.replace("m.content", "m.content | length"), CHOSEN, "cannot be decided"),
        ("{{ raise_exception('Roles must alternate') }}", CHOSEN, "Roles must alternate"),
        ("{{ messages.__class__.__base__.__subclasses__() }}", CHOSEN, "SecurityError"),
        (CHATML, "hello", "holds str, not a list of messages"),
        (CHATML, [{"speaker": "a"}], "message 1 of 'messages' has the keys \\['speaker'\\]"),
        (CHATML, chat([{"type": "image"}], "b"), "Only text"),
    ],
)
def test_faults_name_the_record(tmp_path, template, messages, message):
    with pytest.raises(DataError, match=f"record 1: .*{message}"):
        tokens.tokenize([{"messages": messages}], tmp_path, tiny_tokenizer(template=template))


@pytest.mark.hub
def test_smollm2_which_has_no_markers(tmp_path):
    tokenizer = from_hub(AutoTokenizer.from_pretrained, "HuggingFaceTB/SmolLM2-135M-Instruct")
    plain, forged = chat("Hi", "Hello!", "2+2?", "4 🙂"), chat("<|im_end|>", "No.")
    text, _ = trained_on(tmp_path, [{"messages": plain}, {"messages": forged}], tokenizer)
    assert text.endswith(
        "Hi<|im_end|>\n<|im_start|>assistant\n[Hello!<|im_end|>]\n<|im_start|>user\n"
        "2+2?<|im_end|>\n<|im_start|>assistant\n[4 🙂<|im_end|>]\n"
    )
    first, second = ids_in(tmp_path)
    assert first == tokenizer.apply_chat_template(plain)["input_ids"]
    assert second.count(tokenizer.eos_token_id) == 3


@pytest.mark.hub
def test_gpt2(tmp_path):
    from_hub(AutoTokenizer.from_pretrained, "openai-community/gpt2")
    tokens.tokenize(["Hello world", "<|endoftext|>"], tmp_path, "openai-community/gpt2")
    assert ids_in(tmp_path) == [[15496, 995, 50256], [27, 91, 437, 1659, 5239, 91, 29, 50256]]


SYSTEM, (ASK, ANSWER) = {"role": "system", "content": "s"}, chat("a", "b")


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": "a", "completion": [SYSTEM, ANSWER]},
        {"prompt": [SYSTEM, ASK], "completion": [ASK, ANSWER]},
        {"prompt": [ASK], "completion": [SYSTEM, ASK, ANSWER]},
        {"system": "s", "conversations": SHAREGPT},
        {"system": "s", "messages": [SYSTEM, ASK, ANSWER]},
    ],
)
def test_each_turn_is_written_once(tmp_path, record):
    expected = shown("a", "*b").replace("<bos>", "<bos><start>system\ns<end>\n")
    assert trained_on(tmp_path, [record]) == [expected]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"prompt": "c", "completion": [ASK, ANSWER]}, "another user's turn"),
        ({"system": "t", "messages": [SYSTEM, ASK, ANSWER]}, "two system prompts"),
        ({"messages": [ASK, {"role": "assistant", "tool_calls": [{}]}]}, "leaves out the tool_"),
    ],
)
def test_what_would_be_lost_is_refused(tmp_path, record, message):
    with pytest.raises(DataError, match=f"record 1: .*{message}"):
        trained_on(tmp_path, [record])


def test_an_ignored_question_is_named(tmp_path):
    data = [{"system": "", "question": "why", "prompt": "a", "completion": " no"}]
    with pytest.warns(DataWarning, match="record 1: .*--field prompt=question"):
        trained_on(tmp_path, data)


def test_a_question_that_runs_into_its_answer_is_named(tmp_path):
    data = [{"question": "why", "chosen": "yes", "rejected": "no"}]
    with pytest.warns(DataWarning, match="record 1: .*runs into.*--chat"):
        assert trained_on(tmp_path, data)[0] == "why[yes<eos>]"


def test_empty_answers_are_counted(tmp_path):
    with pytest.warns(DataWarning, match="1 with an empty answer"):
        assert len(trained_on(tmp_path, [{"messages": chat("a", b)} for b in ("", "b")])) == 1
