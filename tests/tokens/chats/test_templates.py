"""Small templates, each with one habit of the real ones."""

import pytest
from transformers.utils import chat_template_utils

from jaxdata import DataError, DataWarning
from tests.tiny_tokenizer import CHATML
from tests.tokens.chats.helpers import CALLS, WITH_TOOLS, call, chatml, say, tool, trained_on

ROUND = [
    say("system", "s"),
    say("user", "user"),
    say("assistant", "assistant", reasoning_content="t ", tool_calls=[call("f", x="y")]),
    say("tool", "tool"),
    say("assistant", " <end> @7391~0@7391~ "),
]
SHOWN = chatml(
    "system s",
    "user user",
    'assistant *t assistantf{"x": "y"}',
    "tool tool",
    "assistant * <end> @7391~0@7391~ ",
)
TWO_TURNS = [say("user", "a"), say("assistant", "b"), say("user", "c"), say("assistant", "d")]


@pytest.mark.parametrize(
    ("usual", "own"),
    [
        ("", ""),
        ("{{ m.content }}", "{% for p in m.content %}{{ p.text }}{% endfor %}"),
        ("{{ m.content }}", "{{ m.content[0].text }}"),
        ("c.function.arguments | tojson", "'' + c.function.arguments"),
        ("c.function.arguments | tojson", "c.function.arguments"),
        ("c.function.", "c."),
        ("{{ c.function.name }}", "{{ c.function.name if c.id | length == 9 }}"),
        ("m.reasoning_content", "m.reasoning"),
        ("{{ m.role }}", "{{ m.role if m.role != 'tool' or m.content == 'tool' }}"),
    ],
)
def test_each_template_gets_the_form_that_it_reads(tmp_path, usual, own):
    template = WITH_TOOLS.replace(usual, own)
    assert trained_on(tmp_path, [{"messages": ROUND}], chat_template=template) == [SHOWN]


@pytest.mark.parametrize(
    ("usual", "own", "missing"),
    [
        ("in messages", "in messages if m.role != 'system'", r"system prompt of message 1"),
        ("in messages", "in messages if m.role != 'user'", r"content of message 2 \(user\)"),
        ("in messages", "in messages if m.role != 'tool'", "tool result of message 4"),
        ("m.reasoning_content", "''", "reasoning of message 3"),
        ("m.content", "m.content if not m.tool_calls", r"content of message 3 \(assistant\)"),
        ("c.function.arguments | tojson", "''", "arguments of a call of message 3"),
        ("tools | tojson", "''", "the record's tools"),
    ],
)
def test_what_is_left_out_is_named_once(tmp_path, usual, own, missing):
    records = [{"messages": ROUND, "tools": [tool("unused")]}] * 3
    with pytest.warns(DataWarning, match=f"record 1: .*leaves out.*{missing}") as caught:
        trained_on(tmp_path, records, chat_template=WITH_TOOLS.replace(usual, own))
    assert len(caught) == 1


def test_calls_and_numbers_that_are_left_out(tmp_path):
    calling = say("assistant", "", tool_calls=[call("f", depth=3)])
    template = WITH_TOOLS.replace("c.function.arguments | tojson", "''")
    with pytest.warns(DataWarning, match="arguments of a call of message 2"):
        trained_on(tmp_path / "a", [{"messages": [ROUND[1], calling]}], chat_template=template)
    untrained = [ROUND[1], calling | {"weight": 0}, *TWO_TURNS[2:]]
    with pytest.warns(DataWarning, match="tool_calls of message 2"):
        trained_on(tmp_path / "b", [{"messages": untrained}], chat_template=CHATML)
    with pytest.raises(DataError, match="leaves out the tool_calls of message 2"):
        trained_on(tmp_path / "c", [{"messages": [ROUND[1], calling]}], chat_template=CHATML)


def looped(user, assistant):
    return (
        "{% for m in messages %}{% if m.role == 'assistant' %}" + assistant + "{% else %}" + user
        + "{% endif %}{% endfor %}{{ 'A:' if add_generation_prompt }}"
    )  # fmt: skip


@pytest.mark.parametrize(
    ("assistant", "expected"),
    [
        ("A:{{ m.content }}<end><eos>", "<start>aA:«b<end><eos>»<start>cA:«d<end><eos>»"),
        ("A:{{ m.content }}", "<start>aA:«b<start>»cA:«d<start>»"),
        (
            "A:{{ m.content }}{{ '<eos>' if loop.last else '<end>' }}",
            "<start>aA:«b<end>»<start>cA:«d<eos>»",
        ),
        (
            "{% generation %}A:{{ m.content }}<end>{% endgeneration %}",
            "<start>aA:«b<end>»<start>cA:«d<end>»",
        ),
        ("A:{{ m.content | upper }}<end>", "<start>aA:«B<end>»<start>cA:«D<end>»"),
    ],
)
def test_the_token_that_stops_a_turn(tmp_path, assistant, expected):
    template = looped("<start>{{ m.content }}", assistant)
    assert trained_on(tmp_path, [{"messages": TWO_TURNS}], chat_template=template) == [expected]


def test_no_token_stops_a_turn(tmp_path):
    template = looped("U:{{ m.content }};", "A:{{ m.content }}" + CALLS + ";")
    with pytest.warns(DataWarning, match="ends message 2 with no token"):
        texts = trained_on(tmp_path, [{"messages": TWO_TURNS}], chat_template=template)
    assert texts == ["U:a;A:«b;»U:c;A:«d;»"]


def test_empty_turns_get_no_loss(tmp_path):
    messages = [say("user", "a"), say("assistant", "", weight=0), say("user", ""), TWO_TURNS[3]]
    (text,) = trained_on(tmp_path, [{"messages": messages}])
    assert text.count("«") == 1
    assert text.endswith("<start>user\n<end>\n<start>assistant\n«d<end>»\n")


def test_chats_of_one_shape_are_rendered_once_each(tmp_path, monkeypatch):
    render, calls = chat_template_utils.render_jinja_template, []

    def counted(*arguments, **options):
        calls.append(None)
        return render(*arguments, **options)

    def record(n):
        calling = say("assistant", "", tool_calls=[call(f"f{n}", x=f'"{n}', y=n) | {"id": str(n)}])
        messages = [*ROUND[:2], calling, say("tool", f"{n}", tool_call_id=str(n)), TWO_TURNS[1]]
        return {"messages": messages, "tools": [tool(f"f{n}")]}

    monkeypatch.setattr(chat_template_utils, "render_jinja_template", counted)
    trained_on(tmp_path / "a", [record(0)])
    for_one = len(calls)
    texts = trained_on(tmp_path / "b", [record(n) for n in range(20)])
    assert len(calls) - for_one == for_one + 19
    assert texts[19].endswith(
        chatml(
            "system s",
            "user user",
            'assistant *f19{"x": "\\"19", "y": 19}',
            "tool 19",
            "assistant *b",
        )
    )


def test_a_role_that_the_template_lacks_is_named(tmp_path):
    template = "{{ raise_exception('No.') if messages[0].role == 'system' }}" + WITH_TOOLS
    with pytest.raises(DataError, match="cannot express a system prompt.*No"):
        trained_on(tmp_path, [{"messages": ROUND}], chat_template=template)
