"""Two plug-in backends that repeat the prompt, written against the release's exports.

They stand for code that others have shipped, so a change to Tokenwire must never need one here.
"""

import tokenwire_backends
from tokenwire_backends import (
    TOKEN_CAPABILITIES,
    Backend,
    EngineStats,
    JobFailed,
    ModelInfo,
    Step,
    TextStep,
    Tokenizer,
    TokenLogprob,
    Unsupported,
    Vocabulary,
)

END = 256


class Bytes(Tokenizer):
    vocabulary = Vocabulary(
        pieces=[*(bytes([byte]) for byte in range(END)), b"<end>"],
        special_ids=frozenset({END}),
        bos_id=None,
        adds_bos=False,
        adds_space=False,
        named_tokens={"eos_token": "<end>"},
    )

    def encode(self, text):
        return [id_ for part in text.split("<end>") for id_ in (*part.encode(), END)][:-1]

    def encode_plain(self, text, *, after_special):
        return list(text.encode())


class Parrot:
    """It inherits nothing from `Backend`, so it gains no method that a later release adds."""

    tokenizer = Bytes()

    def __init__(self, options):
        self.options = options
        self.greeting = options.engine_args["greeting"]

    async def load(self):
        self.facts = ModelInfo(
            context_length=self.options.context_length,
            max_concurrent=self.options.slots,
            end_ids=frozenset({END}),
            capabilities=self.capabilities,
            chat_template="{% for message in messages %}[{{ message.content }}]{% endfor %}",
            sampling_defaults={},
            fingerprint=self.options.model,
            revision=tokenwire_backends.__file__,  # This tells a test whose code has loaded it.
            device="cpu",
            quantization="none",
            versions={"parrot": "1"},
        )

    async def ping(self):
        return EngineStats(cache_use=0.5, recomputed_tokens=1, accepted_drafts=2, rejected_drafts=3)

    async def close(self):
        pass


class TokenParrot(Parrot):
    capabilities = TOKEN_CAPABILITIES

    async def generate(self, job):
        if job.sampling.top_k > END:
            raise Unsupported("sampling.top_k", "has fewer tokens")
        if job.prompt_ids == tuple(b"fail"):
            raise JobFailed("it was asked to")
        if job.constraint and not job.constraint.lark:
            raise JobFailed("the constraint has no grammar")
        constraint = job.constraint and job.constraint.copy()
        script = [*self.greeting.encode(), *job.prompt_ids]
        yield Step(prefilled=len(job.prompt_ids))
        for place in range(len(job.resumed_ids), job.max_tokens):
            token = script[place] if place < len(script) else END
            if constraint:
                token = _nearest_allowed(token, constraint)
                constraint.accept(token)
            scores = [] if job.logprobs is None else [TokenLogprob(token, -0.5, [token], [-0.5])]
            yield Step([token], scores=scores)
            if token in job.ending_ids:
                return


class TextParrot(Parrot, Backend):
    """This one does inherit from `Backend`, as a plug-in may."""

    capabilities = frozenset({"temperature"})
    facts = None

    async def generate(self, job):
        yield TextStep(text=self.greeting, answer_tokens=1)
        text = (
            f"{job.text.prompt} {job.text.messages[-1]['role']} {sorted(job.text.options.items())}"
        )
        yield TextStep(text=text, answer_tokens=2, prompt_tokens=5, last=True)


def _nearest_allowed(wanted, constraint):
    if (forced := constraint.forced()) is not None:
        return forced
    forbidden = constraint.forbidden()
    return int(forbidden.argmin()) if forbidden[wanted] else wanted
