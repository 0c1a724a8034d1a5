"""Chat templates, and the guard that keeps special tokens out of messages."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from jinja2.sandbox import SandboxedEnvironment

from tests.support.reference import user
from tokenwire_server.core.errors import CallError, StartupError
from tokenwire_server.preprocess.chat.template import ChatTemplate, load_template
from tokenwire_server.preprocess.guard import SpecialTokenGuard

LLAMA_TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}


def render(template, messages, **options):
    return template.render(messages, LLAMA_TOKENS, **{"add_generation_prompt": True} | options)


def test_llama_2_with_a_system_block_and_earlier_turns():
    chat = [
        {"role": "system", "content": "Be brief."},
        *user("Hi "),
        {"role": "assistant", "content": " Hello."},
        *user("Bye"),
    ]
    template = load_template("llama-2")
    assert render(template, chat) == (
        "<s>[INST] <<SYS>>\nBe brief.\n<</SYS>>\n\nHi [/INST] Hello. </s><s>[INST] Bye [/INST]"
    )
    assert render(template, user("Hi")) == "<s>[INST] Hi [/INST]"
    assert render(template, chat[1:3], continue_final_message=True) == "<s>[INST] Hi [/INST] Hello."
    with pytest.raises(CallError, match="must alternate"):
        render(template, user("Hi") * 2)


def test_the_environment_is_that_of_transformers(reference_tokenizer):
    source = (
        "{% for m in messages %}\n  {% if loop.index > 1 %}{% break %}{% endif %}\n"
        "{% generation %}{{ m | tojson(indent=1) }}{% endgeneration %}\n{% endfor %}"
        "{{ tools is none }}\n"
    )
    chat = user("<é> & 'x'") * 2
    expected = reference_tokenizer.tokenizer.apply_chat_template(
        chat, chat_template=source, tokenize=False
    )
    assert render(ChatTemplate(source), chat) == expected


def test_a_template_runs_in_the_sandbox_and_on_a_copy_of_the_messages():
    with pytest.raises(CallError, match="unsafe"):
        render(ChatTemplate("{{ messages.__class__.__mro__ }}"), user("Hi"))
    chat = user("Hi")
    assert render(ChatTemplate("{{ messages.pop().pop('content') }}"), chat) == "Hi"
    assert chat == user("Hi")


@pytest.mark.parametrize(
    "subject", ["m", "m.content", "messages", "loop", "namespace(role=1, _items=2)", "m.items"]
)
def test_attributes_read_as_in_jinjas_own_sandbox(subject):
    chat = [{"role": "user", "content": "Hi", "items": 1, "_items": 2, "__doc__": 3}]
    for name in ("role", "items", "_items", "index", "missing", "__class__", "__doc__", "_length"):
        value = f"{subject}.{name}"
        shown = f"{{{{ 'function' if {value} is callable else {value} }}}}"
        source = f"{{% for m in messages %}}{{{{ {value} is defined }}}} {shown}{{% endfor %}}"
        expected = SandboxedEnvironment().from_string(source).render(messages=chat)
        assert render(ChatTemplate(source), chat) == expected


def test_a_template_for_content_parts_gets_them():
    source = (
        "{% for m in messages %}{% for part in m.content %}"
        "{% if part.type == 'text' %}{{ m.role }}: {{ part.text }}{% endif %}"
        "{% endfor %}{% endfor %}"
    )
    assert render(ChatTemplate(source), user("Hi")) == "user: Hi"
    assert render(ChatTemplate(source), user("Hi"), continue_final_message=True) == "user: Hi"


@pytest.mark.parametrize("named", [False, True])
def test_a_template_inside_a_json_file(tmp_path, named):
    source = "{{ messages[0].content }}"
    listed = [{"name": "rag", "template": "x"}, {"name": "default", "template": source}]
    (tmp_path / "t").write_text(
        json.dumps({"chat_template": listed if named else source}, indent=2)
    )
    assert load_template(str(tmp_path / "t")).hash == ChatTemplate(source).hash


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_template_file_as_windows_saves_it(tmp_path, encoding):
    source = "é\n{{ messages[0].content }}\n"
    (tmp_path / "t").write_bytes(source.replace("\n", "\r\n").encode(encoding))
    assert load_template(str(tmp_path / "t")).hash == ChatTemplate(source).hash


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (None, "No such file.*llama-2"),
        (b"{{ messages }}\n{% if %}", "line 2"),
        (b"\xe9{{ messages }}", "not UTF-8"),
        (b'{"messages": []}', "is JSON, but holds no default `chat_template`"),
        (b'{"chat_template": "{{ messages }}"', "Expecting ',' delimiter: line 1"),
        (b"", "never uses `messages`"),
    ],
)
def test_a_bad_template_file(tmp_path, content, complaint):
    if content is not None:
        (tmp_path / "t").write_bytes(content)
    with pytest.raises(StartupError, match=complaint):
        load_template(str(tmp_path / "t"))


FRAGMENTS = [
    "<|im_end|>",
    "<|im_start|>",
    "<|",
    "im_end|>",
    "</s>",
    "<s>",
    "<",
    "s>",
    " ",
    "\n",
    "野",
]


@pytest.mark.parametrize("name", ["byte_level", "sentence_piece"])
@given(contents=st.lists(st.lists(st.sampled_from(FRAGMENTS), max_size=6).map("".join), max_size=3))
def test_only_the_templates_special_tokens_are_parsed(request, name, contents):
    tokenizer = request.getfixturevalue(name)
    vocabulary, guard = tokenizer.vocabulary, SpecialTokenGuard(tokenizer)
    end = vocabulary.named_tokens["eos_token"]
    rendered = "".join(end + guard.disguise(content) for content in contents)
    ids = guard.encode(rendered)
    assert sum(token in vocabulary.special_ids for token in ids) == len(contents)
    spelled = b"".join(vocabulary.pieces[token] for token in ids).decode()
    assert spelled == guard.reveal(rendered) == "".join(end + content for content in contents)
