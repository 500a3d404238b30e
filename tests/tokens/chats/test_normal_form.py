"""The same record gives the same tokens, however it is spelled and stored."""

import csv
import json

import datasets
import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from jaxdata import DataError, DataWarning, calibration, tokens
from tests.helpers import every_row
from tests.tiny_tokenizer import tiny_tokenizer
from tests.tokens.chats.helpers import CALLS, WITH_TOOLS, call, chatml, say, tool, trained_on

TOOLS = [tool("fly", to="string", seats="integer"), tool("pay", sum="number", tags="array")]
RECORDS = [
    {
        "messages": [
            say("user", "go"),
            say("assistant", "", tool_calls=[call("fly", to="Åre", seats=2)]),
            say("tool", "ok"),
            say("assistant", "done", reasoning_content="so "),
        ],
        "tools": TOOLS,
    },
    {
        "messages": [
            say("user", "a"),
            say("assistant", "", tool_calls=[call("x", seats=0.5, tags=[])]),
        ]
    },
    {"messages": [say("user", "a"), say("assistant", "b")]},
]
ROUND = "user go", 'assistant *fly{"to": "Åre", "seats": 2}', "tool ok"
EXPECTED = [
    json.dumps(TOOLS) + chatml(*ROUND, "assistant *so done"),
    chatml("user a", 'assistant *x{"seats": 0.5, "tags": []}'),
    chatml("user a", "assistant *b"),
]
FULL = [{"tools": None} | record for record in RECORDS]


def jsonl(folder):
    (folder / "a.jsonl").write_text("\n".join(map(json.dumps, RECORDS)))
    return folder / "a.jsonl"


def table(folder, records=FULL):
    with open(folder / "a.csv", "w", newline="") as file:
        cells = [[json.dumps(each) if each else "" for each in row.values()] for row in records]
        csv.writer(file).writerows([list(records[0]), *cells])
    return folder / "a.csv"


def parquet(folder):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(FULL), folder / "a.parquet")
    return folder / "a.parquet"


def json_feature(folder):
    features = datasets.Features({key: datasets.List(datasets.Json()) for key in FULL[0]})
    datasets.Dataset.from_list(FULL, features=features).to_parquet(folder / "a.parquet")
    return folder / "a.parquet"


def data_frame(folder):
    pytest.importorskip("pandas")
    return pyarrow.parquet.read_table(parquet(folder)).to_pandas().to_dict("records")


def as_text(value, key):
    """With JSON text in place of everything under `key`."""
    if isinstance(value, dict):
        return {k: json.dumps(v) if k == key else as_text(v, key) for k, v in value.items()}
    return [as_text(each, key) for each in value] if isinstance(value, list) else value


STORES = {
    "jsonl": jsonl,
    "csv": table,
    "parquet": parquet,
    "json feature": json_feature,
    "dataset": lambda _: datasets.Dataset.from_list(FULL),
    "numpy": data_frame,
} | {
    f"{key} as text": lambda _, key=key: as_text(RECORDS, key)
    for key in ("tool_calls", "function", "arguments", "parameters")
}


@pytest.mark.parametrize("store", STORES)
def test_stores(tmp_path, store):
    assert trained_on(tmp_path / "out", STORES[store](tmp_path)) == EXPECTED


def sharegpt(*turns):
    return [{"from": who, "value": text} for who, text in turns]


FLY = {"name": "fly", "arguments": {"to": "Åre", "seats": 2}}
A_B = chatml("user a", "assistant *b")
PAIR = [A_B, chatml("user a", "assistant *c")]
ANSWERS = {"chosen": [say("assistant", "b")], "rejected": [say("assistant", "c")]}
SPELLINGS = {
    "sharegpt tools": (
        {
            "conversations": sharegpt(
                ("human", "go"), ("function_call", json.dumps(FLY)), ("observation", "ok")
            )
        },
        [chatml(*ROUND)],
    ),
    "calls at once": (
        {"conversations": sharegpt(("human", "a"), *[("function_call", '{"name": "f"}')] * 2)},
        [chatml("user a", "assistant *f{}f{}")],
    ),
    "openai functions": (
        {
            "messages": [
                say("user", "go"),
                say("assistant", None, function_call=FLY),
                say("function", "ok"),
            ]
        },
        [chatml(*ROUND)],
    ),
    "result as an object": (
        {
            "messages": [
                say("user", "a"),
                say("tool", {"n": 1}),
                say("assistant", "b", tool_calls=[]),
            ]
        },
        [chatml("user a", 'tool {"n": 1}', "assistant *b")],
    ),
    "null in json text": (
        {
            "messages": [
                say("user", "a"),
                say("assistant", "", tool_calls=[{"name": "f", "arguments": '{"n":null}'}]),
            ]
        },
        [chatml("user a", 'assistant *f{"n": null}')],
    ),
    "columns": (
        {"conversations": {"from": ["human", "gpt"], "value": np.array(["a", "b"])}},
        [A_B],
    ),
    "thinking part": (
        {
            "messages": [
                say("user", "a"),
                say("assistant", [{"type": "thinking", "thinking": "t"}, {"text": "b"}]),
            ]
        },
        [chatml("user a", "assistant *tb")],
    ),
    "contents as text": (
        {"messages": [say("user", '[{"text": "a"}]'), say("assistant", '"b"')]},
        [A_B],
    ),
    "quoted contents": (
        {"messages": [say("user", '"a"'), say("assistant", '"b"')]},
        [chatml('user "a"', 'assistant *"b"')],
    ),
    "json answer": (
        {"prompt": "a", "completion": '[{"role": "cook"}]'},
        ['a«[{"role": "cook"}]<eos>»'],
    ),
    "alpaca": ({"instruction": "a", "input": "", "output": "b"}, [A_B]),
    "alpaca in full": (
        {"instruction": "a", "input": "i", "output": "b", "system": "s", "history": '[["q", "r"]]'},
        [chatml("system s", "user q", "assistant r", "user a\ni", "assistant *b")],
    ),
    "pair after conversations": ({"conversations": sharegpt(("human", "a"))} | ANSWERS, PAIR),
    "pair beside its chosen chat": (
        {"messages": [say("user", "a"), *ANSWERS["chosen"]]} | ANSWERS,
        PAIR,
    ),
    "pair after a question": ({"prompt": None, "Question": "a"} | ANSWERS, PAIR),
    "pair after an instruction": ({"instruction": "a", "input": None} | ANSWERS, PAIR),
    "pair that holds its question": (
        {"question": "why", "chosen": "why yes", "rejected": "why no"},
        ["why« yes<eos>»", "why« no<eos>»"],
    ),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_spellings(tmp_path, name):
    record, expected = SPELLINGS[name]
    assert trained_on(tmp_path, [record]) == expected


def test_pairs_in_a_table(tmp_path):
    path = table(tmp_path, [{"prompt": [say("user", "a")]} | ANSWERS])
    assert trained_on(tmp_path / "out", path) == PAIR


@pytest.mark.parametrize("flag", [{"loss_mask": 0}, {"train": False}, {"weight": np.float32(0)}])
def test_a_turn_without_loss(tmp_path, flag):
    messages = [
        say("user", "a"),
        say("assistant", "x", **flag),
        say("user", "a"),
        say("assistant", "b"),
    ]
    expected = chatml("user a", "assistant x", "user a", "assistant *b")
    assert trained_on(tmp_path, [{"messages": messages}]) == [expected]


@pytest.mark.parametrize("order", [1, -1])
def test_a_field_that_some_records_lack(tmp_path, order):
    records = [{"instruction": "a", "input": "i", "o": "b"}, {"instruction": "a", "o": "b"}]
    field = {"prompt": "{instruction}{input}", "completion": "o"}
    with pytest.warns(DataWarning, match="'input' is null"):
        texts = trained_on(tmp_path / "a", records[::order], field=field, chat=True)
    assert texts[::order] == [chatml("user ai", "assistant *b"), A_B]
    with pytest.raises(DataError, match="no field 'inptu'"):
        trained_on(tmp_path / "b", records, field=field | {"prompt": "{instruction}{inptu}"})


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"prompt": str([say("user", "a")]), "completion": "b"}, "json.dumps, not as Python"),
        ({"conversations": sharegpt(("human", "a"), ("function_call", "f(1)"))}, "not valid JSON"),
        ({"messages": RECORDS[2]["messages"], "tools": "a saw"}, "not a list of tools"),
        (
            {
                "messages": [
                    say("user", "a"),
                    say("assistant", "", tool_calls=[FLY | {"arguments": '{"a'}]),
                ]
            },
            "no JSON object",
        ),
    ],
)
def test_what_cannot_be_read_is_refused(tmp_path, record, message):
    with pytest.raises(DataError, match=f"record 1: .*{message}"):
        trained_on(tmp_path, [record])


@pytest.mark.parametrize("store", ["csv", "json feature", "numpy"])
def test_calibration_reads_the_same_form(tmp_path, store):
    tokenizer = tiny_tokenizer(template=WITH_TOOLS)
    sets = [
        calibration.build(data, tokenizer, num_samples=2, length=200, seed=None)
        for data in (jsonl(tmp_path), STORES[store](tmp_path))
    ]
    one, other = (every_row(each)["input_ids"].tolist() for each in sets)
    assert one == other


@pytest.mark.parametrize("key", ["parameters", "args", "input"])
def test_other_names_of_arguments_and_tools(tmp_path, key):
    turns = [say("user", "a"), say("assistant", "", tool_calls=[{"name": "f", key: {"n": 1}}])]
    (text,) = trained_on(tmp_path, [{"messages": turns, "functions": [tool("listed")]}])
    assert '«f{"n": 1}<end>»' in text
    assert "listed" in text


def test_arguments_under_an_unknown_name_are_refused(tmp_path):
    turns = [say("user", "a"), say("assistant", "", tool_calls=[{"name": "f", "kw": {"n": 1}}])]
    with pytest.raises(DataError, match="an object under 'kw'"):
        trained_on(tmp_path, [{"messages": turns}])


@pytest.mark.parametrize("result", [[], [{"url": "u", "text": "one"}], {"text": "one"}])
def test_a_tools_result_stays_whole(tmp_path, result):
    calling = [say("user", "a"), say("assistant", "", tool_calls=[call("f")])]
    chats = [
        [*calling, say("tool", x), say("assistant", "b")] for x in (result, json.dumps(result))
    ]
    as_object, as_text = trained_on(tmp_path, [{"messages": each} for each in chats])
    assert as_object == as_text


def test_an_empty_result_gets_no_loss_within_an_answer(tmp_path):
    template = (
        "{% for m in messages %}{% if m.role == 'tool' %}[{{ m.content }}]{% else %}"
        "{{ '<start>' + m.role + '\\n' if loop.index < 3 }}{{ m.content }}" + CALLS + "<end>"
        "{% endif %}{% endfor %}"
        "{{ '<start>assistant\\n' if add_generation_prompt and messages | length < 2 }}"
    )
    calling = [say("user", "a"), say("assistant", "", tool_calls=[call("f")])]
    chats = [{"messages": [*calling, say("tool", x), say("assistant", "b")]} for x in ("", "R")]
    empty, full = trained_on(tmp_path, chats, chat_template=template)
    assert empty == full.replace("R", "")
    assert "»[]«" in empty


def test_a_prompt_that_the_answers_quote_is_kept(tmp_path):
    pair = {"question": "Hi", "chosen": "Hi! Yes?", "rejected": "Hi."}
    assert trained_on(tmp_path, [pair], chat=True)[1] == chatml("user Hi", "assistant *Hi.")


def test_a_pairs_history_is_not_left_out_in_silence(tmp_path):
    answers = {side: [say("user", "c"), say("assistant", side)] for side in ("chosen", "rejected")}
    with pytest.warns(DataWarning, match="'conversations' is ignored"):
        trained_on(
            tmp_path, [{"conversations": [say("user", "x"), say("assistant", "y")]} | answers]
        )


def test_openais_pairs_keep_their_tools(tmp_path):
    pair = {side: [say("assistant", side)] for side in ("good", "bad")}
    pair["input"] = {"messages": [say("user", "a")], "tools": [tool("listed")]}
    field = {"prompt": "input.messages", "chosen": "good", "rejected": "bad"}
    assert "listed" in trained_on(tmp_path, [pair], field=field)[0]


def test_a_result_that_is_already_wrapped_is_told(tmp_path):
    wrapping = "{{ '<tool_response>' if m.role == 'tool' }}{{ m.content }}"
    turns = [
        say("user", "a"),
        say("tool", "<tool_response>1</tool_response>"),
        say("assistant", "b"),
    ]
    with pytest.warns(DataWarning, match="already in <tool_response> tags"):
        trained_on(
            tmp_path,
            [{"messages": turns}],
            chat_template=WITH_TOOLS.replace("{{ m.content }}", wrapping),
        )


def test_alpaca_records_with_a_text_field_say_which_is_read(tmp_path):
    records, tokenizer = [{"instruction": "a", "output": "b", "text": "a b"}], tiny_tokenizer()
    with pytest.warns(DataWarning, match="loss on every token.*instruction=instruction"):
        assert tokens.tokenize(records, tmp_path / "a", tokenizer).kind == "documents"
    assert tokens.tokenize(records, tmp_path / "b", tokenizer, field="text").kind == "documents"
    field = {"instruction": "instruction"}
    assert tokens.tokenize(records, tmp_path / "c", tokenizer, field=field).kind == "examples"
