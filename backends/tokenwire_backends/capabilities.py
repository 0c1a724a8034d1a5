"""What a model can do on an engine. The server refuses a request that needs anything else."""

from enum import StrEnum, auto


class Capability(StrEnum):
    """`GetModel` reports these by value. A member equals its value, so a plug-in may use either."""

    # Each of these is a request option of the same name.
    TEMPERATURE = auto()
    TOP_K = auto()
    TOP_P = auto()
    MIN_P = auto()
    SEED = auto()
    LOGIT_BIAS = auto()
    REPETITION_PENALTY = auto()
    FREQUENCY_PENALTY = auto()
    PRESENCE_PENALTY = auto()
    MIN_TOKENS = auto()
    STOP_TOKEN_IDS = auto()
    SUPPRESS_EOS = auto()

    TOKEN_IDS = auto()  # A backend with this is a `Backend`, and one without it a `TextBackend`.
    TOKEN_COUNTS = auto()
    TOKENIZE = auto()
    CONTINUE_FINAL_MESSAGE = auto()
    RESUME = auto()
    EXACT_RESUME = auto()
    CONSTRAINTS = auto()
    LOGPROBS = auto()
    PROMPT_LOGPROBS = auto()
    N = auto()
    CACHE_SALT = auto()
    LORA = auto()
    SOFT_PROMPTS = auto()
    # A backend with one of these two is a `PoolingBackend`, and generates nothing.
    EMBED = auto()
    RERANK = auto()

    # The server derives these from the chat template and the others, whatever a backend claims.
    CHAT = auto()
    TOOLS = auto()
    REASONING = auto()
    IMAGES = auto()  # This follows from `ModelInfo.vision`.
    SCORE = auto()  # This follows from `PROMPT_LOGPROBS`.

    def __repr__(self) -> str:
        return repr(self.value)


# A yield loop has each of these if it takes a parameter of that name.
OPTIONS: frozenset[str] = frozenset(
    {
        *(Capability.TEMPERATURE, Capability.TOP_K, Capability.TOP_P, Capability.MIN_P),
        *(Capability.SEED, Capability.LOGIT_BIAS, Capability.REPETITION_PENALTY),
        *(Capability.FREQUENCY_PENALTY, Capability.PRESENCE_PENALTY),
        *(Capability.MIN_TOKENS, Capability.STOP_TOKEN_IDS, Capability.SUPPRESS_EOS),
    }
)
# Released plug-ins claim this set, so it may never grow.
TOKEN_CAPABILITIES = OPTIONS | {
    *(Capability.TOKEN_IDS, Capability.TOKEN_COUNTS, Capability.TOKENIZE),
    *(Capability.CONTINUE_FINAL_MESSAGE, Capability.RESUME, Capability.CONSTRAINTS),
    *(Capability.LOGPROBS, Capability.PROMPT_LOGPROBS, Capability.N, Capability.CACHE_SALT),
}
