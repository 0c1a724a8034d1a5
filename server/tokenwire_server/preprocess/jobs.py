"""The last step of preprocessing: the rules of an answer, and the job that generates it."""

from dataclasses import replace
from typing import TypeAlias

from tokenwire_backends import Job, Sampling, TextJob
from tokenwire_backends.constraint import Constraint
from tokenwire_server.core.errors import invalid
from tokenwire_server.core.model import ServedModel, turn_end_ids
from tokenwire_server.core.types import Defaults, Ending, FinishReason, Request, given
from tokenwire_server.formats.output import OutputFormat
from tokenwire_server.postprocess.answer import AnswerRules
from tokenwire_server.preprocess.chat.rewrites import developer_as_system
from tokenwire_server.preprocess.prompt import Prompt

Limit: TypeAlias = tuple[int, FinishReason]  # An answer ends at this length, for this reason.
# Dividing logits by less than this overflows, and the result is the most likely token anyway.
_GREEDY_BELOW = 1e-5


def length_limit(max_tokens: int | None, room: int) -> Limit:
    if max_tokens and max_tokens <= room:
        return max_tokens, FinishReason.MAX_TOKENS
    return room, FinishReason.CONTEXT_FULL


def answer_rules(
    request: Request, options: Defaults, limit: Limit, output: OutputFormat, model: ServedModel
) -> AnswerRules:
    stopping, chat, turn_end = options.stopping, request.chat, output.end_of_turn
    sequences = (*stopping.sequences, *options.added_stop_sequences)
    # Later entries overwrite earlier ones, which gives the order of precedence.
    end_of_turn = dict.fromkeys(turn_end_ids(model.info, turn_end), Ending(FinishReason.EOS))
    endings = end_of_turn | dict.fromkeys(stopping.token_ids, Ending(FinishReason.STOP_TOKEN))
    for sequence in sequences:
        if (token := model.special_tokens.get(sequence)) is not None:
            endings[token] = Ending(FinishReason.STOP_SEQUENCE, sequence)
    # A whole value or call must not look cut because the caller also named the end of the turn.
    if request.constrained or (chat and chat.may_call):
        endings |= end_of_turn
    has_free_text = not (request.constraint or (chat and chat.must_call))
    spelled = isinstance(turn_end, str) and has_free_text and not stopping.suppress_eos
    length, at_length = (0, FinishReason.MAX_TOKENS) if request.prompt_only else limit
    return AnswerRules(
        max_tokens=length,
        at_max_tokens=at_length,
        min_tokens=stopping.min_tokens or 0,
        stop_sequences=sequences,
        end_of_turn=str(turn_end) if spelled else "",
        ending_tokens=endings,
        keep_special_tokens=bool(options.output.keep_special_tokens),
        constrained=request.constrained,
        single_call=request.single_call,
        output_format=output,
    )


def token_job(
    request: Request,
    options: Defaults,
    prompt: Prompt,
    rules: AnswerRules,
    constraint: Constraint | None,
    seed: int,
    model: ServedModel,
) -> Job:
    """`seed` serves if neither the request nor the operator has set one."""
    sampling = replace(Sampling(seed=seed), **given(options.sampling))
    if sampling.temperature < _GREEDY_BELOW:
        sampling = replace(sampling, temperature=0.0)
    end_ids = turn_end_ids(model.info, rules.output_format.end_of_turn)
    suppressed = end_ids if options.stopping.suppress_eos else frozenset()
    banned = suppressed.difference(options.stopping.token_ids) | model.info.bans.ids
    if len(banned.union(rules.ending_tokens) if rules.min_tokens else banned) >= model.vocab_size:
        raise invalid("stopping", "leaves no token that could be sampled")
    resumed_ids = tuple(request.resume.token_ids) if request.resume else ()
    return Job(
        prompt_ids=tuple(prompt.ids),
        images=prompt.spans,
        resumed_ids=resumed_ids,
        sampling=sampling,
        max_tokens=max(rules.max_tokens, 1),
        min_tokens=rules.min_tokens,
        ending_ids=frozenset(rules.ending_tokens),
        banned_ids=banned,
        bans=model.info.bans,
        adapter=request.adapter,
        soft_tokens=model.info.adapters.get(request.adapter, 0),
        cache_salt=request.cache_partition,
        tenant=request.tenant.id,
        share=request.tenant.share,
        repeatable=model.auto_seed or options.sampling.seed is not None,
        constraint=constraint,
        logprobs=options.output.logprobs,
        prompt_logprobs=None if resumed_ids or prompt.spans else options.output.prompt_logprobs,
    )


def text_job(job: Job, options: Defaults, prompt: Prompt, text: str, model: ServedModel) -> Job:
    """Add what a text backend needs: the prompt as text, and only the options that were set."""
    if model.vocabulary.adds_bos:
        # The backend's own tokenizer will add one.
        text = text.removeprefix(model.vocabulary.named_tokens.get("bos_token", ""))
    stopping = options.stopping
    endings = {
        "min_tokens": stopping.min_tokens,
        "stop_token_ids": list(stopping.token_ids),
        "suppress_eos": stopping.suppress_eos,
        "max_tokens": stopping.max_tokens and job.max_tokens,
        "stop": [*stopping.sequences, *options.added_stop_sequences],
    }
    values = given(options.sampling) | {name: value for name, value in endings.items() if value}
    accepted = model.capabilities | {"max_tokens", "stop"}
    taken = {name: value for name, value in values.items() if name in accepted}
    chat = prompt.chat and developer_as_system(prompt.chat)
    messages = chat.messages if chat else [{"role": "user", "content": text}]
    added = TextJob(prompt=text, messages=messages, options=taken)
    return replace(job, text=added, repeatable="seed" in taken)
