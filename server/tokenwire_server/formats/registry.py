"""The known formats by name. Each is as its family's chat template writes it."""

# ruff: noqa: RUF001 (DeepSeek's markers have full-width bars)

from dataclasses import replace
from functools import partial

from tokenwire_server.formats.arguments.gemma import GemmaArguments
from tokenwire_server.formats.arguments.pythonic import PythonArguments
from tokenwire_server.formats.arguments.tagged import TaggedArguments
from tokenwire_server.formats.calls import CallFormat
from tokenwire_server.formats.thinking import ThinkingFormat
from tokenwire_server.schemas.dialects import TYPES

REASONING_FORMATS = {
    "think": ThinkingFormat("<think>", "</think>", gap="\n\n"),
    "mistral": ThinkingFormat("[THINK]", "[/THINK]"),
    "seed": ThinkingFormat("<seed:think>", "</seed:think>"),
    "gemma4": ThinkingFormat("<|channel>thought\n", "<channel|>"),
    "harmony": ThinkingFormat(
        "<|channel|>analysis<|message|>",
        "<|end|>",
        gap="<|start|>assistant",
        text_openers=(
            "<|channel|>final<|message|>",
            "<|channel|>final <|constrain|>json<|message|>",
            "<|channel|>commentary<|message|>",
        ),
        text_closers=("<|end|>",),
    ),
    "command-r": ThinkingFormat(
        "<|START_THINKING|>",
        "<|END_THINKING|>",
        text_openers=("<|START_RESPONSE|>",),
        text_closers=("<|END_RESPONSE|>",),
    ),
    "command-text": ThinkingFormat(
        "<|START_THINKING|>",
        "<|END_THINKING|>",
        text_openers=("<|START_TEXT|>",),
        text_closers=("<|END_TEXT|>",),
    ),
    "kimi-k3": ThinkingFormat(
        "<|open|>think<|sep|>",
        "<|close|>think<|sep|>",
        text_openers=("<|open|>response<|sep|>",),
        text_closers=("<|close|>response<|sep|>", "<|close|>message<|sep|>"),
        calls_end_text=True,
    ),
    "minimax-m3": ThinkingFormat("<mm:think>", "</mm:think>"),
    "hunyuan": ThinkingFormat("<think:opensource>", "</think:opensource>"),
    "ifm": ThinkingFormat("<ifm|think>", "</ifm|think>"),
    "apriel": ThinkingFormat(
        "Here are my reasoning steps:",
        "[BEGIN FINAL RESPONSE]",
        gap="\n",
        text_closers=("[END FINAL RESPONSE]",),
    ),
    "solar": ThinkingFormat(
        "<|think|>",
        "<|end|>",
        gap="<|begin|>assistant",
        text_openers=("<|content|>",),
        text_closers=("<|end|>",),
    ),
    "muse": ThinkingFormat(
        " to=self<|message|>",
        "<|eom|>",
        gap="<|start|>assistant",
        text_openers=(" to=user<|message|>", " to=commentary<|message|>"),
        text_closers=("<|eom|>",),
    ),
}

_ARGUMENTS, _PARAMETERS = '{"name": "$name", "arguments": ', '{"name": "$name", "parameters": '
_json = partial(CallFormat, head=_ARGUMENTS, other_heads=(_PARAMETERS,), tail="}", is_json=True)
_COMMAND_R_HEAD = '"tool_name": "$name", "parameters": '

_JSON_FORMATS = {
    "hermes": _json(
        opener="<tool_call>",
        before="\n",
        after="\n",
        closer="</tool_call>",
        between="\n",
        # The second is for copies of SmolLM3's template that have lost its tools.
        signs=('<tool_call>\n{"name": ', "Reasoning Mode: /think"),
    ),
    "smollm2": _json(
        opener="<tool_call>",
        closer="</tool_call>",
        listed=True,
        signs=("872be49dbb638044ad01b60388f48d469ff2980e5f0dccdc22ec907db54d0788",),
    ),
    "mistral": _json(opener="[TOOL_CALLS]", listed=True),
    "mistral-args": CallFormat(
        opener="[TOOL_CALLS]",
        head="$name[ARGS]",
        other_heads=("$name[CALL_ID]$id[ARGS]",),
        between="",
    ),
    "llama3": _json(
        opener="<|python_tag|>",
        head=_PARAMETERS,
        other_heads=(_ARGUMENTS, '{"type": "function", "name": "$name", "parameters": '),
        between="; ",
        bare=True,
    ),
    "granite3": _json(opener="<|tool_call|>", listed=True, signs=("<|tool_call|> followed by",)),
    "nemotron": _json(opener="<TOOLCALL>", closer="</TOOLCALL>", listed=True),
    "apriel": _json(opener="<tool_calls>", closer="</tool_calls>", listed=True),
    "minimax-m1": _json(
        opener="<tool_calls>", before="\n", joint="\n", after="\n", closer="</tool_calls>"
    ),
    "gigachat": _json(opener="<|function_call|>"),
    "command-r": _json(
        opener="<|START_ACTION|>",
        head='\n    {"tool_call_id": "$index", ' + _COMMAND_R_HEAD,
        other_heads=(),
        joint=",",
        last_bracket="\n]",
        closer="<|END_ACTION|>",
        listed=True,
    ),
    "command-r-plus": _json(
        opener="Action:",
        before="\n```json\n",
        head="{" + _COMMAND_R_HEAD,
        other_heads=(),
        after="```",
        listed=True,
    ),
    "apertus": CallFormat(
        opener="<|tools_prefix|>",
        head='{"$name": ',
        tail="}",
        closer="<|tools_suffix|>",
        listed=True,
    ),
    "functionary": CallFormat(opener="<function=", head="$name>", closer="</function>", between=""),
    "deepseek-v3": CallFormat(
        opener="<｜tool▁calls▁begin｜>",
        head="<｜tool▁call▁begin｜>function<｜tool▁sep｜>$name\n```json\n",
        tail="\n```<｜tool▁call▁end｜>",
        joint="\n",
        closer="<｜tool▁calls▁end｜>",
    ),
    "deepseek-v3.1": CallFormat(
        opener="<｜tool▁calls▁begin｜>",
        head="<｜tool▁call▁begin｜>$name<｜tool▁sep｜>",
        tail="<｜tool▁call▁end｜>",
        joint="",
        closer="<｜tool▁calls▁end｜>",
    ),
    "kimi-k2": CallFormat(
        opener="<|tool_calls_section_begin|>",
        head="<|tool_call_begin|>functions.$name:$index<|tool_call_argument_begin|>",
        other_heads=("<|tool_call_begin|>$name:$index<|tool_call_argument_begin|>",),
        tail="<|tool_call_end|>",
        joint="",
        closer="<|tool_calls_section_end|>",
        history_id="functions.$name:$index",
    ),
    "solar": CallFormat(
        opener="<|tool_calls|>",
        head="<|tool_call:begin|>$id<|tool_call:name|>$name<|tool_call:args|>",
        tail="<|tool_call:end|>",
        joint="",
    ),
    "harmony": CallFormat(
        opener="",
        head="<|channel|>commentary to=functions.$name <|constrain|>json<|message|>",
        other_heads=tuple(
            f"{recipient}{kind}<|message|>"
            for recipient in (
                "<|channel|>$type to=functions.$name",
                " to=functions.$name<|channel|>$type",
            )
            for kind in ("", " json", " <|constrain|>json")
        ),
        bare=True,
    ),
}

_QWEN = CallFormat(
    opener="<tool_call>",
    before="\n",
    head="<function=$name>\n",
    arguments=TaggedArguments(
        opener="<parameter=$key>\n",
        closer="\n</parameter>\n",
        end="</function>",
        unclosed=("\n<parameter=", "\n</function>\n</tool_call>"),
    ),
    after="\n",
    closer="</tool_call>",
    between="\n",
    inner_opener="<function=",
)


def _glm(space: str, prefix: str = "", suffix: str = "") -> CallFormat:
    call, key, value = (prefix + tag + suffix for tag in ("tool_call", "arg_key", "arg_value"))
    arguments = TaggedArguments(
        opener=f"<{key}>$key</{key}>{space}<{value}>", closer=f"</{value}>{space}", end=f"</{call}>"
    )
    return CallFormat(opener=f"<{call}>", head=f"$name{space}", arguments=arguments, between=space)


def _in_one_block(each: CallFormat, tag: str, after_name: str) -> CallFormat:
    head = f"{each.opener}$name{after_name}\n"
    return replace(
        each,
        opener=f"<{tag}>",
        before="\n",
        head=head,
        joint="\n",
        between=None,
        after="\n",
        closer=f"</{tag}>",
    )


def _invoke(block: str, prefix: str, attribute: str = "") -> CallFormat:
    arguments = TaggedArguments(
        opener=f'<{prefix}parameter name="$key"{attribute}>',
        closer=f"</{prefix}parameter>\n",
        end=f"</{prefix}invoke>\n",
        type_words=dict.fromkeys(TYPES, "false") | {"string": "true"} if attribute else {},
    )
    head = f'<{prefix}invoke name="$name">\n'
    return CallFormat(
        opener=f"<{block}>",
        before="\n",
        head=head,
        arguments=arguments,
        joint="",
        closer=f"</{block}>",
    )


_IS_STRING = ' string="$type"'
_MUSE = _invoke("atem:function_calls", "atem:")

_TAGGED_FORMATS = {
    "qwen-xml": _QWEN,
    "seed": replace(
        _QWEN,
        opener="<seed:tool_call>",
        arguments=TaggedArguments(
            opener="<parameter=$key>", closer="</parameter>\n", end="</function>"
        ),
        closer="</seed:tool_call>",
    ),
    "glm-4.5": _glm("\n"),
    "glm-4.7": _glm(""),
    "ifm": _in_one_block(_glm("\n", prefix="ifm|"), "ifm|tool_calls", ""),
    "hunyuan": _in_one_block(
        _glm("\n", suffix=":opensource"), "tool_calls:opensource", "<tool_sep:opensource>"
    ),
    "minimax-m2": _invoke("minimax:tool_call", ""),
    "deepseek-v3.2": _invoke("｜DSML｜function_calls", "｜DSML｜", _IS_STRING),
    "deepseek-v4": _invoke("｜DSML｜tool_calls", "｜DSML｜", _IS_STRING),
    "deepseek-v4.1": _invoke("｜DSML｜ calls", "｜DSML｜ ", _IS_STRING),
    "kimi-k3": CallFormat(
        opener="<|close|>response<|sep|><|open|>tools<|sep|>",
        head='<|open|>call tool="$name" index="$index"<|sep|>',
        arguments=TaggedArguments(
            opener='<|open|>argument key="$key" type="$type"<|sep|>',
            closer="<|close|>argument<|sep|>",
            end="<|close|>call<|sep|>",
            type_words={kind: kind for kind in TYPES} | {"integer": "number"},
        ),
        joint="",
        after="<|close|>tools<|sep|>",
        closer="<|close|>message<|sep|>",
        first_index=1,
    ),
    "muse": CallFormat(
        opener="",
        head=f" to=$name<|message|>{_MUSE.opener}\n{_MUSE.head}",
        arguments=_MUSE.arguments,
        tail=_MUSE.closer,
        bare=True,
    ),
}

_python = partial(CallFormat, head="$name", arguments=PythonArguments(), listed=True)

TOOL_FORMATS = {
    **_JSON_FORMATS,
    **_TAGGED_FORMATS,
    "gemma4": CallFormat(
        opener="<|tool_call>",
        head="call:$name",
        arguments=GemmaArguments(),
        closer="<tool_call|>",
        between="",
    ),
    "lfm2": _python(
        opener="<|tool_call_start|>", closer="<|tool_call_end|>", signs=("List of tools: ",)
    ),
    "llama4": _python(
        opener="<|python_start|>",
        closer="<|python_end|>",
        bare=True,
        signs=("[func_name1(params_name1=params_value1",),
    ),
}
