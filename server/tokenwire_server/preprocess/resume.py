"""Check a resumption, and bring postprocessing to where the broken stream had left it."""

from collections.abc import Iterator
from contextlib import contextmanager

from tokenwire_backends import Capability, Job
from tokenwire_backends.errors import ConstraintFailed
from tokenwire_server.constraints.check import AnswerCheck, violated
from tokenwire_server.constraints.matcher import TokenRejected
from tokenwire_server.core.errors import CallError, Reason, invalid
from tokenwire_server.core.model import ServedModel
from tokenwire_server.core.types import Delta, Options, Request, Resume, merge
from tokenwire_server.core.workers import raise_if_cancelled, wait_for
from tokenwire_server.postprocess.answer import Answer
from tokenwire_server.preprocess.extensions import Hooks
from tokenwire_server.preprocess.grammar import refusal
from tokenwire_server.preprocess.jobs import Limit
from tokenwire_server.preprocess.resume_token import PinnedSettings, incompatible
from tokenwire_server.preprocess.validation import check_token_ids


def is_resumable(request: Request, options: Options, has_grammar: bool, model: ServedModel) -> bool:
    if Capability.RESUME not in model.capabilities or (request.n or 1) > 1:
        return False
    return _rebuilds_state(options, has_grammar, model)


def is_preemptible(options: Options, job: Job, model: ServedModel) -> bool:
    """Tell whether the engine can resume the job at any token. `--no-resume` does not matter."""
    if not {Capability.TOKEN_IDS, Capability.RESUME} <= model.info.capabilities:
        return False
    # An engine with its own sampler would draw other tokens than the caller's seed stands for.
    keeps_seed = model.info.replays_sampler or options.sampling.seed is None
    keeps_draws = keeps_seed or not job.sampling.temperature
    return keeps_draws and _rebuilds_state(options, bool(job.constraint), model)


def _rebuilds_state(options: Options, has_grammar: bool, model: ServedModel) -> bool:
    penalizes = options.sampling.frequency_penalty or options.sampling.presence_penalty
    # These tell the answer from the prompt, which an engine with its own sampler may not.
    return model.info.replays_sampler or not (penalizes or has_grammar)


@contextmanager
def rendering(request: Request, pinned: PinnedSettings) -> Iterator[None]:
    """Report a refusal of a prompt that the stream's first replica took as this replica's fault."""
    try:
        yield
    except CallError as error:
        is_refusal = error.reason.status == "INVALID_ARGUMENT"
        if request.resume and is_refusal and not pinned.blames(request):
            raise incompatible(f"this replica refuses the prompt ({error})") from error
        raise


def check_token(
    request: Request, own_token: str, pinned: PinnedSettings, model: ServedModel
) -> None:
    """Raise unless this replica makes the same token of the request as the first one did."""
    if not request.resume:
        return
    if not own_token:
        raise model.unsupported("resume", "cannot rebuild the state of this request")
    if request.resume.resume_token == own_token:
        return
    if pinned.blames(request):
        message = "the token is for another prompt or other settings; send the request as it was"
        raise CallError(Reason.RESUME_MISMATCH, message, field="resume")
    if not pinned.request_hash:
        raise incompatible("this release makes another prompt of the request, or that has changed")
    raise incompatible("this replica has another prompt, adapter, end of a turn or banned token")


def length_limit(resume: Resume, pinned: Limit, own: Limit, model: ServedModel) -> Limit:
    """Check the resumed ids, and return the lower of the token's limit and this replica's own."""
    check_token_ids("resume.token_ids", resume.token_ids, model.vocab_size)
    if own[0] >= pinned[0]:
        return pinned
    if own[0] <= len(resume.token_ids):
        raise incompatible("the answer is already too long for this server")
    return own


def replay(job: Job, answer: Answer, hooks: Hooks) -> Delta:
    """Feed the resumed tokens, and return what they release. The caller already has that."""
    deltas = [Delta([], "")]
    for index, token in enumerate(job.resumed_ids):
        if deltas[-1].ending:
            raise invalid("resume.token_ids", f"go on after the answer's end, at {index} tokens")
        raise_if_cancelled()
        deltas.append(delta := answer.feed(token))
        hooks.replay_output(delta.text, last=delta.ending is not None)
    return merge(deltas)


def follow_constraint(job: Job, field: str, pinned: PinnedSettings) -> None:
    if not (job.constraint and job.resumed_ids):
        return
    job.constraint.extend(job.resumed_ids)
    try:
        if work := job.constraint.prepare():
            wait_for(work)
        job.constraint.forced()
    except TokenRejected as error:
        if pinned.is_from_earlier_release:
            why = f"this release's grammar does not allow the answer, at {error.index} tokens"
            raise incompatible(why) from None
        message = f"break the constraint, at {error.index} tokens"
        raise invalid("resume.token_ids", message) from None
    except ConstraintFailed as failure:
        raise refusal(field, failure) from None


def check_answer(resumed: Delta, answer_check: AnswerCheck, field: str) -> None:
    """Show the check the answer so far, and wait for its verdict if that is the whole answer."""
    try:
        if (work := answer_check.feed(resumed)) and (violation := wait_for(work)):
            raise violated(violation, resumed.choice)
    except ConstraintFailed as failure:
        raise refusal(field, failure) from None
