"""Turn a request into a plan."""

from dataclasses import replace
from datetime import datetime

from tokenwire.v1 import generation_pb2 as pb
from tokenwire_backends import Job, Sampling
from tokenwire_server.constraint.compiling import compile_constraint, is_constrained
from tokenwire_server.extensions import Hooks
from tokenwire_server.model import ServedModel
from tokenwire_server.planning import endings, replay
from tokenwire_server.planning.inputs import build_prompt, fit_for, runnable_prompt
from tokenwire_server.planning.markup import expected_markup
from tokenwire_server.planning.plan import Choice, Plan
from tokenwire_server.planning.resume import Terms
from tokenwire_server.planning.text_jobs import text_job
from tokenwire_server.prompt.builder import Fit, Prompt
from tokenwire_server.request import limits, validation
from tokenwire_server.request.capabilities import request_needs
from tokenwire_server.request.defaults import with_defaults
from tokenwire_server.stream.answer import Answer, AnswerRules, TextAnswer
from tokenwire_server.stream.delta import FinishReason

# Dividing logits by less than this overflows, and the result is the most likely token anyway.
_GREEDY_BELOW = 1e-5


def plan_generation(request: pb.GenerateRequest, model: ServedModel) -> Plan:
    """Raises `CallError` for anything that the engine must not see. Blocks while it works."""
    terms = _checked_terms(request, model)
    options = with_defaults(request, terms.defaults)
    if is_constrained(request):
        # The operator's defaults, that is; a request that sets them itself is refused.
        options.stopping.min_tokens, options.stopping.suppress_eos = 0, False
    wanted = endings.wanted_tokens(request, options.stopping, terms.max_tokens_cap)

    hooks, soft_tokens = model.extensions.for_request(), model.soft_tokens(request.adapter)
    fit = fit_for(terms.context_length - soft_tokens, request.truncation, wanted)
    prompt = runnable_prompt(request, model, hooks, fit, terms.now)
    taken = soft_tokens + len(prompt.ids)
    limit = endings.length_limit(wanted, terms.context_length - taken)

    sampling = _sampling(options.sampling, terms.seed)
    resumable = _resumable(request, sampling, model)
    resume_token = terms.token(request, prompt.ids, model) if resumable else ""
    if request.HasField("resume"):
        replay.check_resumption(request.resume, resume_token, model)
        limit = replay.limit_here(limit, request.resume, taken, model)

    rules = _rules(request, options, prompt, limit, model)
    job = _job(request, options, prompt, sampling, rules, model)
    if not model.gives_tokens:
        job = replace(job, text=text_job(prompt, model, options, wanted and job.max_tokens))
    choices = [_choice(i, job, rules, hooks, terms, model) for i in range(request.n or 1)]
    keep_special = options.output.keep_special_tokens
    echoes = options.output.echo and not job.resumed_ids  # It went out with the first token.
    return Plan(
        choices=choices,
        ending=replay.replay(choices[0]),
        priority=request.priority,
        echo=model.prompts.text_of(prompt, keep_special_tokens=keep_special) if echoes else "",
        min_chunk_tokens=max(options.output.min_chunk_tokens, 1),
        truncated_tokens=prompt.truncated_tokens,
        seed=_reported_seed(job),
        resume_token=resume_token,
    )


def plan_tokenization(request: pb.TokenizeRequest, model: ServedModel) -> Prompt:
    """The prompt that `plan_generation` would make, but with no limit unless it is to be cut."""
    model.check_name(request.model)
    model.require("tokenize", request.WhichOneof("input") or "input")
    fit = Fit()
    if request.truncation:
        stopping, cap = model.defaults.stopping, model.max_tokens_cap
        wanted = endings.wanted_tokens(pb.GenerateRequest(), stopping, cap)
        fit = fit_for(model.facts.context_length, request.truncation, wanted)
    return build_prompt(request, model, model.extensions.for_request(), fit, datetime.now())


def _checked_terms(request: pb.GenerateRequest, model: ServedModel) -> Terms:
    # The token first, so that another model is reported as such, not through what else differs.
    if request.HasField("resume"):
        model.require("resume", "resume")
        terms = Terms.of_token(request.resume.resume_token, model)
    else:
        terms = Terms.of_server(model)
    model.check_name(request.model)
    validation.check_options(request, model.vocab_size)
    for capability, field in request_needs(request):
        model.require(capability, field)
    limits.check_size("cache_salt", request.cache_salt, limits.CACHE_SALT_CHARACTERS, "characters")
    if request.HasField("n"):
        validation.check_range("n", request.n, 1, model.max_choices)
    return terms


def _rules(
    request: pb.GenerateRequest,
    options: pb.Defaults,
    prompt: Prompt,
    limit: tuple[int, FinishReason],
    model: ServedModel,
) -> AnswerRules:
    sequences = (*options.stopping.sequences, *options.added_stop_sequences)
    markup, constrained = expected_markup(request, prompt, model), is_constrained(request)
    structured = constrained or bool(markup.tool_format)
    return AnswerRules(
        max_tokens=limit[0],
        at_max_tokens=limit[1],
        min_tokens=options.stopping.min_tokens,
        stop_sequences=sequences,
        ending_tokens=endings.ending_tokens(
            model, options.stopping, sequences, structured=structured
        ),
        keep_special_tokens=options.output.keep_special_tokens,
        constrained=constrained,
        markup=markup,
    )


def _job(
    request: pb.GenerateRequest,
    options: pb.Defaults,
    prompt: Prompt,
    sampling: Sampling,
    rules: AnswerRules,
    model: ServedModel,
) -> Job:
    constraint = None
    if rules.constrained:
        assert model.constraints
        constraint = compile_constraint(request, rules.markup, model.constraints)
    output, resumed_ids = options.output, tuple(request.resume.token_ids)
    scores_prompt = output.HasField("prompt_logprobs") and not resumed_ids
    return Job(
        prompt_ids=tuple(prompt.ids),
        resumed_ids=resumed_ids,
        sampling=sampling,
        max_tokens=rules.max_tokens,
        min_tokens=rules.min_tokens,
        ending_ids=frozenset(rules.ending_tokens),
        banned_ids=endings.banned_tokens(model, options.stopping, rules.ending_tokens),
        adapter=request.adapter,
        soft_tokens=model.soft_tokens(request.adapter),
        cache_salt=request.cache_salt,
        repeatable=model.auto_seed or options.sampling.HasField("seed"),
        constraint=constraint,
        logprobs=output.logprobs if output.HasField("logprobs") else None,
        prompt_logprobs=output.prompt_logprobs if scores_prompt else None,
    )


def _choice(
    index: int, job: Job, rules: AnswerRules, hooks: Hooks, terms: Terms, model: ServedModel
) -> Choice:
    if job.text:
        return Choice(job, TextAnswer(rules), hooks)
    if index:
        constraint = job.constraint and job.constraint.copy()
        job = replace(job, choice=index, constraint=constraint, prompt_logprobs=None)
        hooks = hooks.for_another_choice()
    # The terms' seed is random even if the request has its own, and a resumption has the same one.
    return Choice(job, Answer(rules, model.vocabulary, f"{terms.seed} {index}"), hooks)


def _resumable(request: pb.GenerateRequest, sampling: Sampling, model: ServedModel) -> bool:
    if "resume" not in model.capabilities or request.n > 1:
        return False
    tells_answer_from_prompt = (
        sampling.frequency_penalty or sampling.presence_penalty or is_constrained(request)
    )
    return model.facts.replays_sampler or not tells_answer_from_prompt


def _reported_seed(job: Job) -> int | None:
    """Return the seed only if sending it back would repeat the answer."""
    repeatable = "seed" in job.text.options if job.text else job.repeatable
    return job.sampling.seed if repeatable else None


def _sampling(given: pb.Sampling, seed: int) -> Sampling:
    values = {field.name: value for field, value in given.ListFields()}
    values["logit_bias"] = dict(given.logit_bias)
    values.setdefault("seed", seed)
    if values.get("temperature", 1) < _GREEDY_BELOW:
        values["temperature"] = 0.0
    return Sampling(**values)
