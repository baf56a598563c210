"""Each shape of record reaches the model as its chat template writes it."""

import copy
import json

import pytest

from quantrun.errors import Refusal
from tests.data.test_files import as_parquet, as_table
from tests.support.data import as_lines, decoded
from tests.support.models import tokenizer

TEMPLATE = (
    "{{ bos_token }}{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}"
    "{% if m.role == 'system' and not loop.first %}{{ raise_exception('System comes first') }}{% endif %}"
    "[{{ m.role }}] {{ m.content }}{% if m.tool_calls %}{{ m.tool_calls[0].function.arguments.city }}{% endif %}"
    "{{ eos_token }}{% endfor %}{% if add_generation_prompt %}[assistant]{% endif %}"
)
CHAT = [{"role": "user", "content": "Add.\n\n2 and 3"}, {"role": "assistant", "content": "5"}]


def with_template(template, adds_bos=True):
    copied = copy.deepcopy(tokenizer(adds_bos))
    copied.chat_template = template
    return copied


@pytest.fixture
def seen(choose):
    def seen(records, name="a.jsonl", template=TEMPLATE, adds_bos=True, **settings):
        content = as_lines(records) if isinstance(records, list) else records
        return decoded(
            choose(content, name, preprocessor=with_template(template, adds_bos), seq_len=200, **settings), True
        )

    return seen


@pytest.mark.parametrize("adds_bos", [True, False])
@pytest.mark.parametrize(
    "record",
    [
        {"messages": CHAT, "prompt": "only the start"},
        {"Messages": [{"Role": "USER", "Content": [{"type": "text", "text": CHAT[0]["content"]}]}, CHAT[1]]},
        {
            "conversations": [{"from": "human", "value": CHAT[0]["content"]}, {"from": "gpt", "value": "5"}],
            "system": None,
        },
        {"instruction": "Add.", "input": "2 and 3", "output": "5", "text": "the same again"},
        {"Instruction ": "Add.\r\n\r\n2 and 3", "Output": 5},
        {"instruction": "Add.\n\n2 and 3", "input": None, "output": "5"},
        {"instruction": "Add.", "context": "2 and 3", "response": "5"},
        {"prompt": CHAT[0]["content"], "completion": " 5"},
        {"prompt": CHAT[:1], "completion": CHAT[1:]},
        CHAT,
    ],
    ids=lambda record: " ".join(map(str, record))[:40],
)
def test_every_shape_gives_what_the_template_does_with_one_bos(record, adds_bos, seen):
    expected = with_template(TEMPLATE).apply_chat_template(CHAT, tokenize=False)
    assert expected.count("<s>") == 1 and seen([record] * 2, adds_bos=adds_bos) == [expected] * 2


def test_tables_hold_the_shapes_too(seen):
    expected = seen([{"messages": CHAT}])
    assert seen(as_parquet([{"messages": CHAT}]), "a.parquet") == expected
    assert seen(as_table([["messages"], [json.dumps(CHAT)]]), "a.csv") == expected
    assert (
        seen(as_table([["Instruction", "Input", "Output"], ["Add.", "2 and 3", 5]], delimiter=";"), "a.csv") == expected
    )


def test_a_model_without_a_template_gets_the_plain_layout(seen):
    record = {"system": "Be brief.", "instruction": "Add.", "output": "5"}
    assert seen([record], template=None) == ["<s>System: Be brief.\n\nUser: Add.\n\nAssistant: 5"]


def test_a_shape_or_a_column_can_be_named(seen):
    record = {"instruction": "Add.", "output": "5", "text": "Plain", "chosen": CHAT}
    assert seen([record], shape="text") == seen([record], column="text") == ["<s>Plain"]
    assert seen([record], column="chosen") == seen([{"messages": CHAT}])
    with pytest.raises(Refusal, match="the fields of the shape sharegpt"):
        seen([record], shape="sharegpt")
    with pytest.raises(Refusal, match=r"no field 'body', which data\.column names\. It has: instruction, output"):
        seen([record], column="body")


def test_an_open_question_tools_and_dates(seen):
    assert seen([{"instruction": "Add.", "output": None}]) == ["<s>[user] Add.</s>[assistant]"]
    call = {"role": "assistant", "content": "", "tool_calls": [{"function": {"arguments": {"city": "Oslo"}}}]}
    assert seen([{"messages": [call], "tools": [{"name": "f"}]}]) == ['<s>[{"name": "f"}][assistant] Oslo</s>']
    assert seen([{"messages": CHAT}], template="{{ strftime_now('%Y-%m-%d') }}") == ["2025-01-01"]


def test_ready_ids_are_taken_as_they_are_less_their_padding(choose):
    records = [{"input_ids": [5, 6, 7]}, {"input_ids": list(range(99))}]
    records += [
        {"input_ids": [1, 8, 9], "attention_mask": [0, 1, 1]},
        {"input_ids": [8, 9, 1], "attention_mask": [1, 1, 0]},
    ]
    assert choose(as_lines(records), "a.jsonl").sequences == [[5, 6, 7], list(range(48)), [8, 9], [8, 9]]


def test_what_the_template_rejects_is_counted_named_and_replaced(choose):
    records = [{"messages": [{"role": "user", "content": f"Question {number}"}]} for number in range(20)]
    records[3] = {"messages": [*CHAT, {"role": "system", "content": "Late"}]}
    samples = choose(as_lines(records), "a.jsonl", preprocessor=with_template(TEMPLATE), samples=19)
    assert len(samples.sequences) == 19
    assert "a.jsonl, line 4: the chat template does not take it: System comes first" in samples.warnings[0]
    with pytest.raises(Refusal, match=r"1 of \d+ samples .* more than data.max_unusable=0 allows. .*line 4"):
        choose(None, "a.jsonl", preprocessor=with_template(TEMPLATE), samples=20, max_unusable=0)


@pytest.mark.parametrize(
    ("good", "bad", "message"),
    [
        ({"messages": CHAT}, {"messages": [{"role": "narrator", "content": "x"}]}, "the role 'narrator'"),
        ({"messages": CHAT}, {"messages": [{"role": "user", "said": "x"}]}, "neither 'content' nor 'value'"),
        ({"messages": CHAT}, {"messages": [{"role": "user", "content": [{"type": "audio"}]}]}, "type 'audio'"),
        ({"messages": CHAT}, {"messages": ["x"]}, "expected a list of messages"),
        ({"input_ids": [1]}, {"input_ids": [1, -100]}, "expected a list of token ids"),
        ({"input_ids": [1]}, {"input_ids": [1, 2], "attention_mask": [1]}, "not as long"),
    ],
)
def test_a_broken_record_is_named_by_its_line(good, bad, message, seen):
    with pytest.raises(Refusal, match=f"a.jsonl, line 2: .*{message}"):
        seen([good, bad])
