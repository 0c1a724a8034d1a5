"""The fields that change an answer on some route of ours, or on vLLM, llama-server, Ollama, TGI or
TEI. One that a route has not read is refused, unless its value asks for nothing.

A field that only tunes another, as `mirostat_tau` tunes `mirostat`, need not be listed.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

from tokenwire_server.api.http.fields import Fields


class Refusal(NamedTuple):
    why: str
    neutral: tuple[object, ...]


KnownFields: TypeAlias = Mapping[str, Refusal]

_EMPTY: tuple[object, ...] = (False, "", [], {})  # 0 equals `False`.
_PLAIN_TEXT: dict[str, object] = {"format": {"type": "text"}}
_USUAL_VERBOSITY: dict[str, object] = {"verbosity": "medium"}


def _refused(why: str, names: str = "", **neutral: tuple[object, ...]) -> dict[str, Refusal]:
    """Each of `names` is neutral when it is empty, and each keyword at the values that it lists."""
    values = dict.fromkeys(names.split(), _EMPTY) | neutral
    return {name: Refusal(why, each) for name, each in values.items()}


_UNSUPPORTED = "is not supported"
_ELSEWHERE = "is not for this route"
_OWN_TEMPLATE = "only the operator can set the template, with --chat-template"

PROMPT: KnownFields = {
    **_refused(
        _UNSUPPORTED,
        "prompt_embeds mm_processor_kwargs media_io_kwargs previous_input_messages tool_prompt "
        "allow_special_tokens input_prefix input_suffix input_extra with_pieces prompt_name",
        parse_special=(True,),
    ),
    **_refused(_OWN_TEMPLATE, "chat_template template"),
    **_refused("is not supported; put them in a message", "documents"),
    **_refused("is not supported; write the model's own markers into the prompt", "suffix"),
    **_refused("is not supported; use tools and tool_calls", "functions"),
    **_refused("is not supported; use tool_choice", function_call=("none", "auto", "")),
    **_refused("is not supported; use add_special_tokens", add_bos=()),
    **_refused(
        "this server stores nothing; send the whole conversation",
        "previous_response_id conversation context",
    ),
    **_refused("is for a prompt with no template; send it to /v1/completions", "raw"),
    **_refused(
        _ELSEWHERE,
        "prompt messages input inputs system instructions images tools chat_template_kwargs "
        "add_generation_prompt continue_final_message enable_thinking think",
        tool_choice=("none", "auto", {"type": "none"}, {"type": "auto"}),
        reasoning_effort=("none", ""),
        reasoning=({}, {"effort": "none"}, {"enabled": False}),
        thinking=(False, {}, {"type": "disabled"}),
    ),
}

GENERATION: KnownFields = {
    **PROMPT,
    **_refused(
        "is a way of sampling that this server lacks",
        "use_beam_search mirostat dynatemp_range dry_multiplier xtc_probability samplers "
        "repetition_detection logits_processors watermark watermarking",
        length_penalty=(1, 0),
        typical_p=(1,),
        tfs_z=(1,),
        top_n_sigma=(-1, 0),
        adaptive_target=(-1,),
        min_keep=(0, 1),
    ),
    **_refused(
        _UNSUPPORTED,
        "allowed_token_ids bad_words include_stop_str_in_output n_indent shift "
        "grammar_lazy grammar_triggers preserved_tokens reasoning_budget_message "
        "reasoning_budget_start_tag reasoning_budget_end_tag reasoning_budget_end_tags "
        "kv_transfer_params ec_transfer_params vllm_xargs audio moderation background "
        "logprob_token_ids post_sampling_probs decoder_input_details response_fields "
        "return_tokens return_token_ids return_tokens_as_token_ids return_token_offsets "
        "return_prompt_text enable_response_messages",
        t_max_predict_ms=(-1, 0),
    ),
    **_refused("is not supported; name an adapter as the model", "lora"),
    **_refused("is not supported, unless it equals n", best_of=(1,)),
    **_refused("is not supported; ask for it in a message", verbosity=("medium", "")),
    **_refused("can only be text", modalities=(["text"], [])),
    **_refused(
        "is not supported; reasoning always comes apart from the text",
        reasoning_format=("auto", "deepseek", "parsed"),
    ),
    **_refused(
        "is not supported, since this server runs no tools",
        "container mcp_servers",
        web_search_options=(False,),
    ),
    **_refused(
        "is the name of a field over gRPC",
        "sampling stopping output constraint lark_grammar choices resume keep_special_tokens",
    ),
    **_refused(
        _ELSEWHERE,
        "echo return_full_text logprobs top_logprobs n_probs top_n_tokens output_config",
        text=(*_EMPTY, _PLAIN_TEXT, _USUAL_VERBOSITY, _PLAIN_TEXT | _USUAL_VERBOSITY),
        n=(1,),
        prompt_logprobs=(),
        thinking_token_budget=(-1,),
    ),
}

POOLING: KnownFields = {
    **_refused(
        _UNSUPPORTED,
        "messages images chat_template chat_template_kwargs instruction mm_processor_kwargs "
        "late_chunking rank_fields max_chunks_per_doc max_tokens_per_doc max_tokens_per_query",
        add_special_tokens=(True,),
        padding=(False, "do_not_pad"),
    ),
    **_refused(
        "is not supported; vectors are little-endian 32-bit floats",
        embed_dtype=("float32",),
        endianness=("native", "little"),
        output_dtype=("float",),
        embedding_type=("float",),
        embedding_types=(["float"],),
    ),
    **_refused(_ELSEWHERE, "query documents top_n raw_scores dimensions", normalize=()),
}


def refuse_unread(body: Fields, known: KnownFields) -> None:
    for name in body.names():
        if (refusal := known.get(name)) and body.take(name, Any) not in refusal.neutral:
            raise body.unsupported(name, refusal.why)
