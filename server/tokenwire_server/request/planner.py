"""Turn a request into a plan: a job for the backend, and rules for the stages after it."""

import secrets
from dataclasses import dataclass

from tokenwire.v1 import generation_pb2 as pb
from tokenwire_backends import Job, Sampling
from tokenwire_server.errors import invalid
from tokenwire_server.model import ServedModel
from tokenwire_server.prompt.builder import Fit, Prompt
from tokenwire_server.request import validation
from tokenwire_server.request.defaults import with_defaults
from tokenwire_server.stream.answer import AnswerRules, Ending, FinishReason

# Dividing logits by less than this overflows, and the result is the most likely token anyway.
_GREEDY_BELOW = 1e-5
# JavaScript holds integers exactly up to here.
_SEED_BITS = 53


@dataclass(frozen=True, slots=True, kw_only=True)
class Plan:
    job: Job
    rules: AnswerRules
    echo: str
    min_chunk_tokens: int
    truncated_tokens: int


def plan_generation(request: pb.GenerateRequest, model: ServedModel) -> Plan:
    """Raises `CallError` for anything that the engine must not see. Blocks while it tokenizes."""
    model.check_name(request.model)
    validation.check_options(request, model.vocab_size)
    options = with_defaults(request, model.defaults)
    stopping, output = options.stopping, options.output
    max_tokens = _max_tokens(request, stopping, model.max_tokens_cap)

    prompt = _runnable_prompt(request, model, max_tokens)
    room = model.facts.context_length - len(prompt.ids)
    if max_tokens and max_tokens <= room:
        at_max_tokens = FinishReason.MAX_TOKENS
    else:
        max_tokens, at_max_tokens = room, FinishReason.CONTEXT_FULL

    sequences = (*stopping.sequences, *options.added_stop_sequences)
    endings = _ending_tokens(model, stopping, sequences)
    banned = model.facts.end_ids.difference(stopping.token_ids) if stopping.suppress_eos else set()
    if len(banned | endings.keys() if stopping.min_tokens else banned) >= model.vocab_size:
        raise invalid("stopping", "leaves no token that could be sampled")

    keep_special = output.keep_special_tokens
    return Plan(
        job=Job(
            prompt_ids=tuple(prompt.ids),
            sampling=_sampling(options.sampling),
            max_tokens=max_tokens,
            min_tokens=stopping.min_tokens,
            ending_ids=frozenset(endings),
            banned_ids=frozenset(banned),
        ),
        rules=AnswerRules(
            max_tokens=max_tokens,
            at_max_tokens=at_max_tokens,
            min_tokens=stopping.min_tokens,
            stop_sequences=sequences,
            ending_tokens=endings,
            keep_special_tokens=keep_special,
        ),
        echo=model.prompts.text_of(prompt, keep_special_tokens=keep_special) if output.echo else "",
        min_chunk_tokens=max(output.min_chunk_tokens, 1),
        truncated_tokens=prompt.truncated_tokens,
    )


def plan_tokenization(request: pb.TokenizeRequest, model: ServedModel) -> Prompt:
    """The prompt that `plan_generation` would make, but with no limit unless it is to be cut."""
    model.check_name(request.model)
    if not request.truncation:
        return _prompt(request, model, Fit())
    max_tokens = _max_tokens(pb.GenerateRequest(), model.defaults.stopping, model.max_tokens_cap)
    return _prompt(request, model, _fit(model, request.truncation, max_tokens))


def _max_tokens(request: pb.GenerateRequest, stopping: pb.Stopping, cap: int | None) -> int | None:
    wanted = stopping.max_tokens
    if wanted and not request.stopping.HasField("max_tokens"):
        # A default must not cut an answer short of the caller's own minimum.
        wanted = max(wanted, stopping.min_tokens)
    if cap and request.stopping.min_tokens > cap:
        message = f"is {stopping.min_tokens}, above this server's cap of {cap} tokens"
        raise invalid("stopping.min_tokens", message)
    return min(filter(None, (wanted, cap)), default=None)


def _fit(model: ServedModel, truncation: pb.Truncation, max_tokens: int | None) -> Fit:
    context = model.facts.context_length
    longest = context - 1
    if truncation != pb.TRUNCATION_KEEP_END:
        return Fit(refuse_above=longest)
    if max_tokens is None:
        return Fit(refuse_above=longest, cut_above=longest, cut_to=context * 3 // 4)
    target = context - min(max_tokens, context // 2)
    return Fit(refuse_above=longest, cut_above=target, cut_to=target)


def _runnable_prompt(
    request: pb.GenerateRequest, model: ServedModel, max_tokens: int | None
) -> Prompt:
    prompt = _prompt(request, model, _fit(model, request.truncation, max_tokens))
    field = request.WhichOneof("input") or ""
    if not prompt.ids:
        raise invalid(field, "is empty and has no BOS to start from; send some text, or add_bos")
    # A tokenizer can have added tokens for which the model has no embedding.
    validation.check_token_ids(field, prompt.ids, model.vocab_size)
    return prompt


def _prompt(
    request: pb.GenerateRequest | pb.TokenizeRequest, model: ServedModel, fit: Fit
) -> Prompt:
    add_bos = request.add_bos if request.HasField("add_bos") else None
    if add_bos and model.vocabulary.bos_id is None:
        raise invalid("add_bos", "this model has no BOS token")
    if request.HasField("prompt"):
        return model.prompts.from_text(request.prompt, add_bos, fit)
    if request.HasField("chat"):
        return model.prompts.from_chat(validation.conversation(request.chat), add_bos, fit)
    if isinstance(request, pb.GenerateRequest) and request.HasField("tokens"):
        validation.check_token_ids("tokens.ids", request.tokens.ids, model.vocab_size)
        return model.prompts.from_ids(list(request.tokens.ids), add_bos, fit)
    choices = ", ".join(field.name for field in request.DESCRIPTOR.oneofs_by_name["input"].fields)
    raise invalid("input", f"is not set; send one of {choices}")


def _ending_tokens(
    model: ServedModel, stopping: pb.Stopping, sequences: tuple[str, ...]
) -> dict[int, Ending]:
    """Later entries overwrite earlier ones, which gives the order of precedence."""
    endings = dict.fromkeys(model.facts.end_ids, Ending(FinishReason.EOS))
    endings |= dict.fromkeys(stopping.token_ids, Ending(FinishReason.STOP_TOKEN))
    for sequence in sequences:
        if (token := model.special_tokens.get(sequence)) is not None:
            endings[token] = Ending(FinishReason.STOP_SEQUENCE, sequence)
    return endings


def _sampling(given: pb.Sampling) -> Sampling:
    return Sampling(
        temperature=given.temperature if given.temperature >= _GREEDY_BELOW else 0.0,
        top_k=given.top_k,
        top_p=given.top_p,
        min_p=given.min_p,
        repetition_penalty=given.repetition_penalty,
        frequency_penalty=given.frequency_penalty,
        presence_penalty=given.presence_penalty,
        seed=given.seed if given.HasField("seed") else secrets.randbits(_SEED_BITS),
        logit_bias=dict(given.logit_bias),
    )
