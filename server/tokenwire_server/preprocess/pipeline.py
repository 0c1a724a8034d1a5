"""The preprocessing pipeline. `Preprocessor.plan` shows its steps, which each run once."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any, Generic, TypeVar

from tokenwire_backends import Job, Sampling, Tokenizer
from tokenwire_backends.images import Vision
from tokenwire_server.constraints.check import AnswerCheck
from tokenwire_server.constraints.constraint import ConstraintCompiler
from tokenwire_server.core import limits
from tokenwire_server.core.errors import CallError, invalid
from tokenwire_server.core.model import ServedModel
from tokenwire_server.core.types import Ending, Request, ScoreRequest
from tokenwire_server.core.workers import raise_if_cancelled
from tokenwire_server.postprocess.answer import Answer, AnswerRules, TextAnswer
from tokenwire_server.postprocess.detokenizer import detokenize
from tokenwire_server.preprocess import jobs, resume, validation
from tokenwire_server.preprocess.chat.format import ChatFormat
from tokenwire_server.preprocess.defaults import defaults_for, with_defaults
from tokenwire_server.preprocess.extensions import Hooks
from tokenwire_server.preprocess.grammar import (
    compile_grammar,
    constraint_field,
    has_grammar,
    read_schemas,
)
from tokenwire_server.preprocess.images import find_spans
from tokenwire_server.preprocess.output import OutputFormats
from tokenwire_server.preprocess.prompt import LengthBudget, Prompt, PromptBuilder
from tokenwire_server.preprocess.resume_token import ResumeTokens

AnswerT = TypeVar("AnswerT", Answer, TextAnswer)


@dataclass(frozen=True, slots=True)
class Choice(Generic[AnswerT]):
    job: Job
    answer: AnswerT
    hooks: Hooks
    check: AnswerCheck


@dataclass(frozen=True, slots=True, kw_only=True)
class Plan:
    """All that the service needs to run a valid request."""

    job: Job  # This is the first choice's, and stands for what all have in common.
    choices: list[Choice[Any]]
    ending: Ending | None  # It is set if the resumed tokens already end the answer.
    priority: int
    preemptible: bool
    echo: str
    min_chunk_tokens: int
    truncated_tokens: int
    resume_token: str
    constraint_field: str  # A grammar that fails in the middle of an answer is blamed on it.


@dataclass(frozen=True, slots=True)
class ScorePlan:
    job: Job  # Each candidate's tokens are added to its prompt.
    candidates: list[list[int]]
    priority: int
    truncated_tokens: int


class Preprocessor:
    """Its methods block, and are safe to call from several threads. They raise `CallError`."""

    def __init__(
        self,
        model: ServedModel,
        tokenizer: Tokenizer,
        chat: ChatFormat | None,
        compiler: ConstraintCompiler | None,
        extensions: Hooks,
        vision: Vision | None = None,
    ) -> None:
        self.model, self._compiler, self._extensions = model, compiler, extensions
        self._prompts = PromptBuilder(model, tokenizer, chat, vision)
        self._output_formats = OutputFormats(model, tokenizer, chat)
        self._resume_tokens = ResumeTokens(model)

    def plan(self, request: Request) -> Plan:
        model, prompts = self.model, self._prompts
        # A resume token is read first, so that another model is reported as such.
        pinned = self._resume_tokens.pinned_settings(request)
        validation.validate(request, model, pinned.max_tokens_cap)
        options = with_defaults(request, pinned.defaults, pinned.max_tokens_cap)

        soft_tokens = model.info.adapters.get(request.adapter, 0)
        context = pinned.context_length - soft_tokens
        budget = LengthBudget(context, options.stopping.max_tokens, bool(request.truncation))
        hooks = self._extensions.for_request()
        with resume.rendering(request, pinned):
            prompt = self._prompt(request, hooks, pinned.now, budget)

        limit = jobs.length_limit(budget.max_tokens, context - len(prompt.ids))
        output_format = self._output_formats.of(request, options, prompt, pinned)
        resumable = resume.is_resumable(
            request, options, has_grammar(request, output_format), model
        )
        token = self._resume_tokens.token(pinned, request, prompt) if resumable else ""
        resume.check_token(request, token, pinned, model)
        if request.resume:
            room = model.info.context_length - soft_tokens - len(prompt.ids)
            own_limit = jobs.length_limit(model.max_tokens_cap, room)
            limit = resume.length_limit(request.resume, limit, own_limit, model)
        self._show_ids_to_hooks(request, prompt)

        schemas = read_schemas(request)
        constraint = compile_grammar(request, schemas, output_format, self._compiler)

        rules = jobs.answer_rules(request, options, limit, output_format, model)
        job = jobs.token_job(request, options, prompt, rules, constraint, pinned.seed, model)
        if not model.gives_tokens:
            text = prompts.text_of(prompt, keep_special_tokens=True)
            job = jobs.text_job(job, options, prompt, text, model)
        choices = [
            self._choice(index, job, rules, hooks, AnswerCheck(schemas, constraint), pinned.seed)
            for index in range(request.n or 1)
        ]
        echo = ""
        if options.output.echo and not job.resumed_ids:  # It went out with the first token.
            echo = prompts.text_of(prompt, keep_special_tokens=rules.keep_special_tokens)
        resumed = resume.replay(job, choices[0].answer, hooks)
        resume.follow_constraint(job, field := constraint_field(request), pinned)
        resume.check_answer(resumed, choices[0].check, field)
        return Plan(
            job=job,
            choices=choices,
            ending=resumed.ending,
            priority=request.priority,
            preemptible=resume.is_preemptible(options, job, model),
            echo=echo,
            min_chunk_tokens=options.output.min_chunk_tokens or 1,
            truncated_tokens=prompt.truncated_tokens,
            resume_token=token,
            constraint_field=field,
        )

    def plan_each(self, requests: Sequence[Request]) -> list[Plan]:
        """Plan a list of prompts, and name the one that is at fault."""
        choices = len(requests) * (requests[0].n or 1)
        limits.check_count("prompt", choices, limits.HTTP_CHOICES, "choices in all")
        plans, tokens = list[Plan](), 0
        for index, request in enumerate(requests):
            raise_if_cancelled()
            try:
                plans.append(self.plan(request))
            except CallError as error:
                if error.field.partition(".")[0] in ("prompt", "tokens"):
                    error.field = f"prompt[{index}]"
                raise
            tokens += len(plans[-1].job.prompt_ids)
            limits.check_count("prompt", tokens, limits.HTTP_PROMPT_TOKENS, "tokens or more")
        return plans

    def plan_scoring(self, request: ScoreRequest) -> ScorePlan:
        model = self.model
        validation.validate_scoring(request, model)
        candidates = self._candidate_ids(request)
        longest = max(candidates, key=len)
        soft_tokens = model.info.adapters.get(request.adapter, 0)
        context = model.info.context_length - soft_tokens
        # An engine samples one token after each candidate, which needs a position too.
        budget = LengthBudget(context, len(longest) + 1, bool(request.truncation))
        prompt = self._prompt(request, self._extensions.for_request(), datetime.now(), budget)
        self._show_ids_to_hooks(request, prompt)
        field = f"candidates[{candidates.index(longest)}]"
        budget.check(len(prompt.ids) + len(longest), field, "with this candidate ")
        job = Job(
            prompt_ids=tuple(prompt.ids),
            images=prompt.spans,
            sampling=Sampling(temperature=0),
            max_tokens=1,
            adapter=request.adapter,
            soft_tokens=soft_tokens,
            cache_salt=request.cache_partition,
            tenant=request.tenant.id,
            share=request.tenant.share,
            prompt_logprobs=0,
            prompt_logprobs_from=len(prompt.ids),
        )
        return ScorePlan(job, candidates, request.priority, prompt.truncated_tokens)

    def tokenize(self, request: Request) -> tuple[Sequence[int], str]:
        """Return the ids and the text of `plan`'s prompt, with no limit unless it is to be cut."""
        model, prompts, budget = self.model, self._prompts, LengthBudget()
        validation.validate_tokenization(request, model)
        if request.truncation:
            defaults = defaults_for(request, model)
            stopping = with_defaults(request, defaults, model.max_tokens_cap).stopping
            budget = LengthBudget(model.info.context_length, stopping.max_tokens, truncates=True)
        hooks = self._extensions.for_request()
        prompt = prompts.render(request, hooks, datetime.now())
        if not request.truncation:
            limits.check_response(len(prompt.text or ""), "send less text")
        prompt = prompts.truncate(prompts.tokenize(prompt, budget), budget)
        prompt = _with_token_hooks(prompt, hooks, budget)
        return prompt.ids, prompts.text_of(prompt, keep_special_tokens=True)

    def _prompt(
        self, request: Request, hooks: Hooks, now: datetime, budget: LengthBudget
    ) -> Prompt:
        prompt = self._prompts.render(request, hooks, now)
        prompt = self._prompts.tokenize(prompt, budget)
        prompt = self._prompts.truncate(prompt, budget)
        prompt = _with_token_hooks(prompt, hooks, budget)
        validation.check_prompt_ids(request.input_field, prompt.ids, self.model)
        return prompt

    def _candidate_ids(self, request: ScoreRequest) -> list[list[int]]:
        """The hooks may refuse a candidate, but a rewritten one would not be what was asked."""
        hooks, candidates = self._extensions.for_request(), []
        for index, text in enumerate(request.candidates):
            raise_if_cancelled()
            hooks.on_input(text, "assistant" if request.chat else None)
            if not (ids := self._prompts.continuation(text)):
                raise invalid(f"candidates[{index}]", "is empty")
            validation.check_token_ids(f"candidates[{index}]", ids, self.model.vocab_size)
            candidates.append(ids)
        return candidates

    def _show_ids_to_hooks(self, request: Request, prompt: Prompt) -> None:
        """Let the hooks refuse what came as token ids, which they cannot rewrite.

        These are other instances than the request's own, whose state a resumption must not change.
        """
        resumed = request.resume.token_ids if request.resume else ()
        if not (resumed or (request.tokens and self._extensions.see_input)):
            return
        hooks = self._extensions.for_request()
        if hooks.see_input:
            ids = [*(prompt.ids if request.tokens else ()), *resumed]
            text = detokenize(self.model.vocabulary, ids, keep_special_tokens=True)
            hooks.on_input(text, "assistant" if request.chat else None)
        if resumed:
            hooks.on_tokens([*prompt.ids, *resumed])

    def _choice(
        self,
        index: int,
        job: Job,
        rules: AnswerRules,
        hooks: Hooks,
        check: AnswerCheck,
        seed: int,
    ) -> Choice[Any]:
        if not self.model.gives_tokens:
            return Choice(job, TextAnswer(rules), hooks, check)
        if index:
            constraint = job.constraint and job.constraint.copy()
            job = replace(job, choice=index, constraint=constraint, prompt_logprobs=None)
            hooks = hooks.for_another_choice()
        # The pinned seed is random even if the request has its own, and a resumption shares it.
        return Choice(job, Answer(rules, self.model.vocabulary, f"{seed} {index}"), hooks, check)


def _with_token_hooks(prompt: Prompt, hooks: Hooks, budget: LengthBudget) -> Prompt:
    ids = hooks.on_tokens(list(prompt.ids))
    budget.check(len(ids), prompt.field)
    return replace(prompt, ids=ids, spans=find_spans(ids, prompt.shown))
