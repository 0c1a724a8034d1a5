"""Turn a request into a plan: a job for the backend, and rules for the stages after it."""

import secrets
from dataclasses import dataclass

from tokenwire.v1 import generation_pb2 as pb
from tokenwire_backends import Job, Sampling
from tokenwire_server.errors import invalid
from tokenwire_server.extensions import Hooks
from tokenwire_server.model import ServedModel
from tokenwire_server.prompt.builder import Fit, Prompt
from tokenwire_server.request import validation
from tokenwire_server.request.capabilities import request_needs
from tokenwire_server.request.defaults import with_defaults
from tokenwire_server.request.inputs import build_prompt, fit_for, runnable_prompt
from tokenwire_server.request.text_jobs import text_job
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
    seed: int | None  # `None` if the backend was given none.
    hooks: Hooks


def plan_generation(request: pb.GenerateRequest, model: ServedModel) -> Plan:
    """Raises `CallError` for anything that the engine must not see. Blocks while it tokenizes."""
    model.check_name(request.model)
    validation.check_options(request, model.vocab_size)
    for capability, field in request_needs(request):
        model.require(capability, field)
    soft_tokens = model.soft_tokens(request.adapter)
    options = with_defaults(request, model.defaults)
    stopping, output = options.stopping, options.output
    max_tokens = _max_tokens(request, stopping, model.max_tokens_cap)

    context = model.facts.context_length - soft_tokens
    hooks = model.extensions.for_request()
    prompt = runnable_prompt(
        request, model, hooks, fit_for(context, request.truncation, max_tokens)
    )
    room = context - len(prompt.ids)
    passed_max_tokens = max_tokens and min(max_tokens, room)
    if max_tokens and max_tokens <= room:
        at_max_tokens = FinishReason.MAX_TOKENS
    else:
        max_tokens, at_max_tokens = room, FinishReason.CONTEXT_FULL

    sequences = (*stopping.sequences, *options.added_stop_sequences)
    endings = _ending_tokens(model, stopping, sequences)
    banned = model.facts.end_ids.difference(stopping.token_ids) if stopping.suppress_eos else set()
    if len(banned | endings.keys() if stopping.min_tokens else banned) >= model.vocab_size:
        raise invalid("stopping", "leaves no token that could be sampled")

    sampling = _sampling(options.sampling)
    text = None if model.gives_tokens else text_job(prompt, model, options, passed_max_tokens)
    keep_special = output.keep_special_tokens
    return Plan(
        job=Job(
            prompt_ids=tuple(prompt.ids),
            sampling=sampling,
            max_tokens=max_tokens,
            min_tokens=stopping.min_tokens,
            ending_ids=frozenset(endings),
            banned_ids=frozenset(banned),
            adapter=request.adapter,
            soft_tokens=soft_tokens,
            text=text,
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
        seed=sampling.seed if not text or "seed" in text.options else None,
        hooks=hooks,
    )


def plan_tokenization(request: pb.TokenizeRequest, model: ServedModel) -> Prompt:
    """The prompt that `plan_generation` would make, but with no limit unless it is to be cut."""
    model.check_name(request.model)
    model.require("tokenize", request.WhichOneof("input") or "input")
    fit = Fit()
    if request.truncation:
        max_tokens = _max_tokens(
            pb.GenerateRequest(), model.defaults.stopping, model.max_tokens_cap
        )
        fit = fit_for(model.facts.context_length, request.truncation, max_tokens)
    return build_prompt(request, model, model.extensions.for_request(), fit)


def _max_tokens(request: pb.GenerateRequest, stopping: pb.Stopping, cap: int | None) -> int | None:
    wanted = stopping.max_tokens
    if wanted and not request.stopping.HasField("max_tokens"):
        # A default must not cut an answer short of the caller's own minimum.
        wanted = max(wanted, stopping.min_tokens)
    if cap and request.stopping.min_tokens > cap:
        message = f"is {stopping.min_tokens}, above this server's cap of {cap} tokens"
        raise invalid("stopping.min_tokens", message)
    return min(filter(None, (wanted, cap)), default=None)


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
    values = {field.name: value for field, value in given.ListFields()}
    values["logit_bias"] = dict(given.logit_bias)
    values.setdefault("seed", secrets.randbits(_SEED_BITS))
    if values.get("temperature", 1) < _GREEDY_BELOW:
        values["temperature"] = 0.0
    return Sampling(**values)
