"""Turn a request into a plan."""

from collections.abc import Sequence
from datetime import datetime

from tokenwire.v1 import generation_pb2 as pb
from tokenwire_backends import Job, Sampling
from tokenwire_server.errors import CallError, Reason, invalid
from tokenwire_server.extensions import Hooks
from tokenwire_server.model import ServedModel
from tokenwire_server.prompt.builder import Fit, Prompt
from tokenwire_server.request import validation
from tokenwire_server.request.capabilities import request_needs
from tokenwire_server.request.defaults import with_defaults
from tokenwire_server.request.inputs import build_prompt, fit_for, runnable_prompt
from tokenwire_server.request.plan import Plan
from tokenwire_server.request.resume import Terms, incompatible
from tokenwire_server.request.text_jobs import text_job
from tokenwire_server.stream.answer import Answer, AnswerRules, Ending, FinishReason, TextAnswer

# Dividing logits by less than this overflows, and the result is the most likely token anyway.
_GREEDY_BELOW = 1e-5


def plan_generation(request: pb.GenerateRequest, model: ServedModel) -> Plan:
    """Raises `CallError` for anything that the engine must not see. Blocks while it tokenizes."""
    resuming, resumed_ids = request.HasField("resume"), tuple(request.resume.token_ids)
    if resuming:
        model.require("resume", "resume")
    # First, so that another model is reported as such, and not through what else differs with it.
    terms = (
        Terms.of_token(request.resume.resume_token, model) if resuming else Terms.of_server(model)
    )
    model.check_name(request.model)
    validation.check_options(request, model.vocab_size)
    for capability, field in request_needs(request):
        model.require(capability, field)
    soft_tokens = model.soft_tokens(request.adapter)
    options = with_defaults(request, terms.defaults)
    stopping, output = options.stopping, options.output
    wanted = _max_tokens(request, stopping, terms.max_tokens_cap)

    hooks = model.extensions.for_request()
    fit = fit_for(terms.context_length - soft_tokens, request.truncation, wanted)
    prompt = runnable_prompt(request, model, hooks, fit, terms.now)
    taken = soft_tokens + len(prompt.ids)
    max_tokens, at_max_tokens = _limit(wanted, terms.context_length - taken)
    sampling = _sampling(options.sampling, terms.seed)
    resume_token = terms.token(request, prompt.ids, model) if _resumable(sampling, model) else ""
    if resuming:
        _check_resumption(request.resume, resume_token, model)
        # The token's limits are another replica's, and may be above this one's.
        here = _limit(model.max_tokens_cap, model.facts.context_length - taken)
        if here[0] < max_tokens:
            if here[0] <= len(resumed_ids):
                raise incompatible("the answer is already too long for this server")
            max_tokens, at_max_tokens = here

    sequences = (*stopping.sequences, *options.added_stop_sequences)
    endings = _ending_tokens(model, stopping, sequences)
    banned = model.facts.end_ids.difference(stopping.token_ids) if stopping.suppress_eos else set()
    if len(banned | endings.keys() if stopping.min_tokens else banned) >= model.vocab_size:
        raise invalid("stopping", "leaves no token that could be sampled")

    keep_special = output.keep_special_tokens
    rules = AnswerRules(
        max_tokens=max_tokens,
        at_max_tokens=at_max_tokens,
        min_tokens=stopping.min_tokens,
        stop_sequences=sequences,
        ending_tokens=endings,
        keep_special_tokens=keep_special,
    )
    answer = Answer(rules, model.vocabulary)
    text = None if model.gives_tokens else text_job(prompt, model, options, wanted and max_tokens)
    echoes = output.echo and not resumed_ids  # The echo went out with the first token.
    return Plan(
        job=Job(
            prompt_ids=tuple(prompt.ids),
            resumed_ids=resumed_ids,
            sampling=sampling,
            max_tokens=max_tokens,
            min_tokens=stopping.min_tokens,
            ending_ids=frozenset(endings),
            banned_ids=frozenset(banned),
            adapter=request.adapter,
            soft_tokens=soft_tokens,
            text=text,
        ),
        answer=TextAnswer(rules) if text else answer,
        ending=_replay(resumed_ids, answer, hooks),
        hooks=hooks,
        priority=request.priority,
        echo=model.prompts.text_of(prompt, keep_special_tokens=keep_special) if echoes else "",
        min_chunk_tokens=max(output.min_chunk_tokens, 1),
        truncated_tokens=prompt.truncated_tokens,
        seed=sampling.seed if not text or "seed" in text.options else None,
        resume_token=resume_token,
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
    return build_prompt(request, model, model.extensions.for_request(), fit, datetime.now())


def _max_tokens(request: pb.GenerateRequest, stopping: pb.Stopping, cap: int | None) -> int | None:
    wanted = stopping.max_tokens
    if wanted and not request.stopping.HasField("max_tokens"):
        # A default must not cut an answer short of the caller's own minimum.
        wanted = max(wanted, stopping.min_tokens)
    if cap and request.stopping.min_tokens > cap:
        message = f"is {stopping.min_tokens}, above this server's cap of {cap} tokens"
        raise invalid("stopping.min_tokens", message)
    return min(filter(None, (wanted, cap)), default=None)


def _limit(max_tokens: int | None, room: int) -> tuple[int, FinishReason]:
    if max_tokens and max_tokens <= room:
        return max_tokens, FinishReason.MAX_TOKENS
    return room, FinishReason.CONTEXT_FULL


def _resumable(sampling: Sampling, model: ServedModel) -> bool:
    tells_answer_from_prompt = sampling.frequency_penalty or sampling.presence_penalty
    return "resume" in model.capabilities and (
        model.facts.replays_sampler or not tells_answer_from_prompt
    )


def _check_resumption(resume: pb.Resume, own_token: str, model: ServedModel) -> None:
    if not own_token:
        raise model.unsupported("resume", "cannot rebuild the state of this request")
    if resume.resume_token != own_token:
        message = "the token is for another prompt or other settings; send the request as it was"
        raise CallError(Reason.RESUME_MISMATCH, message, field="resume")
    validation.check_token_ids("resume.token_ids", resume.token_ids, model.vocab_size)


def _replay(ids: Sequence[int], answer: Answer, hooks: Hooks) -> Ending | None:
    """Put the stages in the state that they had after `ids`. The caller has their output."""
    ending = None
    for index, token in enumerate(ids):
        if ending:
            raise invalid("resume.token_ids", f"go on after the answer's end, at {index} tokens")
        delta = answer.feed(token)
        hooks.on_output(delta.text, last=delta.ending is not None)
        ending = delta.ending
    return ending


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


def _sampling(given: pb.Sampling, seed: int) -> Sampling:
    values = {field.name: value for field, value in given.ListFields()}
    values["logit_bias"] = dict(given.logit_bias)
    values.setdefault("seed", seed)
    if values.get("temperature", 1) < _GREEDY_BELOW:
        values["temperature"] = 0.0
    return Sampling(**values)
