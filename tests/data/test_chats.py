"""A chat gives the tokens of the tokenizer's own `apply_chat_template`, from any file."""

import copy

import datasets
import pytest

from tests.data.test_files import as_parquet
from tests.data.test_shapes import with_template
from tests.support.data import as_lines, decoded
from tests.support.models import tokenizer

# It shows every key, and tells null from absent and from empty. It writes no BOS, though the tokenizer would add one.
SHOWS_ALL = (
    "{{ tools | tojson(sort_keys=true) }}{% if messages[0].role != 'system' %}[default]{% endif %}"
    "{% for m in messages %}{{ m | tojson(sort_keys=true) }}{% endfor %}"
)


def call(name, arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def tool(name, *parameters):
    return {"name": name, "parameters": {"properties": {key: {"type": "string"} for key in parameters}}}


ANSWER = {"role": "assistant", "content": "Done."}
RECORDS = [
    {"messages": [{"role": "system", "content": ""}, {"role": "user", "content": "  Indented\r\n"}, ANSWER]},
    {"messages": [{"role": "developer", "content": "Be brief."}, {**ANSWER, "thinking": "Hm.", "channel": "final"}]},
    {"messages": [{"role": "user", "content": "Why?"}, {**ANSWER, "reasoning": "Because."}]},
    {
        "tools": [tool("read", "path"), tool("write", "content", "value")],
        "messages": [
            {"role": "assistant", "content": None, "tool_calls": [call("read", {"path": "a"})]},
            {"role": "ipython", "content": "b", "name": "read"},
            {"role": "assistant", "content": "", "tool_calls": [call("write", {"content": "b", "value": "c"})]},
        ],
    },
]
# Arrow has no type for these beside the others.
OF_OTHER_TYPES = [
    {"messages": [{"role": "assistant", "tool_calls": [call("f", '{"a":1}'), call("g", {"limit": None})]}]},
    {"messages": [{"role": "tool", "content": {"degrees": 3}}, ANSWER]},
]


def template_tokens(preprocessor, records):
    return [
        preprocessor.apply_chat_template(record["messages"], tools=record.get("tools"), return_dict=False)
        for record in records
    ]


@pytest.mark.parametrize("kind", ["jsonl", "parquet", "saved", "json in parquet"])
def test_every_key_arrives_as_it_was_written(kind, choose, tmp_path):
    preprocessor, records = with_template(SHOWS_ALL), RECORDS + OF_OTHER_TYPES * ("json" in kind)
    columns = [{"tools": None} | record for record in records]
    content = {"jsonl": lambda: as_lines(records), "parquet": lambda: as_parquet(columns)}.get(kind, lambda: None)()
    name = "chats.jsonl" if kind == "jsonl" else "chats" if kind == "saved" else "chats.parquet"
    if kind == "saved":
        datasets.Dataset.from_list(columns).save_to_disk(tmp_path / name)
    if kind == "json in parquet":
        features = datasets.Features({key: datasets.List(datasets.Json()) for key in ("tools", "messages")})
        datasets.Dataset.from_list(columns, features=features).to_parquet(tmp_path / name)
    assert choose(content, name, preprocessor=preprocessor, seq_len=2000).sequences == template_tokens(
        preprocessor, records
    )


def test_a_tokenizer_that_lays_out_chats_in_code(choose):
    class InCode(type(tokenizer())):
        def apply_chat_template(self, messages, tools=None, add_generation_prompt=False, **options):
            return [7, *(len(message["content"]) for message in messages), 9]

    preprocessor = copy.deepcopy(tokenizer())
    preprocessor.__class__, preprocessor.chat_template = InCode, None
    assert choose(as_lines(RECORDS[2:3]), "a.jsonl", preprocessor=preprocessor).sequences == [[7, 4, 5, 9]]


PARTS = {"role": "assistant", "content": [{"type": "text", "text": "One"}, {"type": "text", "text": "two"}]}
CALLING = {"role": "assistant", "content": None, "tool_calls": [call("f", '{"a": 1}')]}
ARGUMENTS = "messages[0].tool_calls[0].function.arguments"


@pytest.mark.parametrize(
    ("template", "message", "expected"),
    [
        ("{% for part in messages[0].content %}{{ part.text }}|{% endfor %}", PARTS, "One|two|"),
        ("{{ messages[0].content }}", PARTS, "One\ntwo"),
        ("<{% if messages[0].content is string %}{{ messages[0].content }}{% endif %}", PARTS, "<One\ntwo"),
        ("{{ '<' + messages[0].content }}", CALLING, "<"),
        (f"{{% for key, value in {ARGUMENTS} | items %}}{{{{ key }}}}={{{{ value }}}}{{% endfor %}}", CALLING, "a=1"),
        (f"{{{{ '<' + {ARGUMENTS} }}}}", {**CALLING, "tool_calls": [call("f", {"a": 1})]}, '<{"a": 1}'),
    ],
)
def test_a_template_that_cannot_take_a_chat_as_it_is_gets_it_in_its_own_form(template, message, expected, choose):
    samples = choose(as_lines([{"messages": [message]}]), "a.jsonl", preprocessor=with_template(template))
    assert decoded(samples) == [expected]
