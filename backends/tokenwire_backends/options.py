"""The operator's options for an engine.

Each is declared here and nowhere else: its flag, its variable, its row in the manual and the check
that a backend honours it all come from the declaration.
"""

from collections.abc import Mapping, Sequence
from dataclasses import Field, dataclass, field, fields
from typing import Any

from tokenwire_backends.errors import LoadError

COUNT = (1, 2**31 - 1)
_TOKENS = (4, 2**30)
# This value of `quantize` is for a draft model, whose rounding changes no answer.
INT8_IF_POSSIBLE = "int8 if possible"


@dataclass(frozen=True)
class Flag:
    """How a field is set from the command line."""

    help: str
    metavar: str | None = None
    # A number must lie in this range, and must be an integer if the bounds are.
    within: tuple[float, float] | None = None
    choices: Sequence[str] = ()
    # Only these built-in backends honour the option; if it is empty, all of them do.
    backends: Sequence[str] = ()
    name: str = ""  # This replaces a field's plural name, since a flag takes one value at a time.
    pools: bool = True  # If false, the option means nothing to an embedding model or a reranker.

    @staticmethod
    def of(option: Field[Any]) -> "Flag":
        flag: Flag = option.metadata.get("flag") or Flag("")
        return flag


def flag_name(option: Field[Any]) -> str:
    return "--" + (Flag.of(option).name or option.name).replace("_", "-")


def option(default: Any, help: str, metavar: str | None = None, **details: Any) -> Any:
    """Declare a dataclass field that is also a flag. `details` are the other fields of `Flag`."""
    metadata = {"flag": Flag(help, metavar, **details)}
    if default == {}:
        return field(default_factory=dict, metadata=metadata)
    return field(default=default, metadata=metadata)


@dataclass(frozen=True, slots=True, kw_only=True)
class LoadOptions:
    """What the operator has set for the engine. `None` leaves the choice to the backend."""

    model: str
    revision: str | None = option(None, "A branch, tag or commit of a hub model.", "REF")
    context_length: int | None = option(
        None,
        "The most tokens in one request, prompt and answer together. The default is the least of "
        "the model's window, 32,768 and what fits in memory.",
        "N",
        within=_TOKENS,
    )
    cache_tokens: int | None = option(
        None,
        "The size of the KV cache that all requests share. The default follows free memory.",
        "N",
        within=_TOKENS,
        backends=("transformers", "llama-cpp", "exllamav2"),
        pools=False,
    )
    max_concurrent: int | None = option(
        None,
        "How many requests run at once. The default is 16 on a CPU, more on a GPU, vLLM's own "
        "choice on vLLM, and 1 for a yield loop. For embeddings and reranking it is the most "
        "inputs in a batch, by default 64.",
        "N",
        within=COUNT,
    )
    threads: int | None = option(
        None,
        "How many threads compute. The default follows the cores and the CPU quota.",
        "N",
        within=(1, 512),
        backends=("transformers", "llama-cpp", "chatglm", "python"),
    )
    device: str | None = option(
        None,
        "Where the model runs: cpu, cuda or, on transformers, cuda:N or mps. The default is a GPU "
        "if there is one, and cpu for a loop's loader.",
        "NAME",
        backends=("transformers", "llama-cpp", "chatglm", "python"),
    )
    dtype: str | None = option(
        None,
        "The type of the weights: float32, float16, bfloat16 or auto. The default is the model's "
        "own, and float32 for transformers on a CPU.",
        "NAME",
        backends=("transformers", "vllm", "chatglm", "python"),
    )
    gpu_layers: int | None = option(
        None,
        "How many layers go on the GPU. The default, -1, is all if the build has a GPU.",
        "N",
        within=(-1, 2**16),
        backends=("llama-cpp",),
    )
    trust_remote_code: bool = option(
        False,
        "Run Python code that ships with the model.",
        backends=("transformers", "vllm", "chatglm", "python"),
    )
    engine_args: Mapping[str, Any] = option(
        {}, "An argument for the engine itself.", "KEY=VALUE", name="engine_arg"
    )
    adapters: Mapping[str, str] = option(
        {},
        "A LoRA or a soft prompt that a request can name.",
        "NAME=PATH",
        name="adapter",
        backends=("transformers", "llama-cpp", "vllm"),
        pools=False,
    )
    max_memory: Mapping[str, str] = option(
        {},
        "The most that weights may take on a device, such as 8GiB. The rest is offloaded.",
        "[cpu=]SIZE",
        backends=("transformers",),
        pools=False,
    )
    offload_folder: str | None = option(
        None,
        "Where weights beyond --max-memory go. The default is the compile cache's folder, unless "
        "accelerate offloads them.",
        "PATH",
        backends=("transformers",),
        pools=False,
    )
    loader: str | None = option(
        None,
        "A function that returns the model and the tokenizer for a yield loop.",
        "MODULE:FUNCTION",
        backends=("python",),
    )
    loop_text: str | None = option(
        None,
        "Whether a loop yields new text or all of its text so far.",
        choices=("delta", "cumulative"),
        backends=("python",),
    )
    loop_options: str | None = option(
        None,
        "The options that a loop honours, such as temperature,top_p or none. Others are refused. "
        "The default is those that its parameters take.",
        "NAMES",
        backends=("python",),
    )
    mmproj: str | None = option(
        None,
        "The GGUF file of the model's image encoder, on disk or on the hub.",
        "FILE",
        backends=("llama-cpp",),
        pools=False,
    )
    original: str | None = option(
        None,
        "The model that an embedding or reranking GGUF file was converted from, on disk or on the "
        "hub. The default is the one in the file's folder.",
        "MODEL",
        backends=("llama-cpp",),
    )
    no_images: bool = option(
        False,
        "Serve only text, and load no image encoder.",
        backends=("transformers", "vllm"),
    )
    no_prefix_cache: bool = option(
        False, "Compute every prompt afresh.", backends=("transformers", "llama-cpp", "vllm")
    )
    draft_model: str | None = option(
        None,
        "A smaller model with the same vocabulary, which guesses the next tokens. It changes no "
        "answer.",
        "MODEL",
        backends=("transformers", "llama-cpp"),
        pools=False,
    )
    no_speculation: bool = option(False, "Turn speculative decoding off.")
    kv_dtype: str | None = option(
        None,
        "The type of the KV cache on a CPU. The default is int8 beside quantized weights, and "
        "otherwise follows the weights.",
        choices=("int8", "float16"),
        backends=("transformers",),
        pools=False,
    )
    quantize: str | None = option(
        None,
        "Quantize the weights as they load, on a CPU.",
        choices=("int8",),
        backends=("transformers",),
    )
    compile_cache: str | None = option(
        None,
        "Where compiled code is kept. The default is tokenwire/compiled in XDG_CACHE_HOME or "
        "~/.cache.",
        "PATH",
        backends=("transformers",),
    )

    @property
    def slots(self) -> int:
        """Return how many jobs a batching engine runs at once, unless a GPU has room for more."""
        return self.max_concurrent or 16

    @property
    def drafts_by_itself(self) -> bool:
        """Tell whether a model should draft with its own layer for multi-token prediction."""
        return not (self.no_speculation or self.draft_model)

    @property
    def batch_inputs(self) -> int:
        """Return how many inputs a batch of an embedding model or a reranker may hold."""
        return self.max_concurrent or 64


def given_options(options: LoadOptions, kind: type[LoadOptions] = LoadOptions) -> list[Field[Any]]:
    """Return the fields of `kind` that are not at their defaults."""
    unset = kind(model=options.model)
    return [
        each for each in fields(kind) if getattr(options, each.name) != getattr(unset, each.name)
    ]


def refuse_generation_options(options: LoadOptions) -> None:
    """Raise for an option that is set, and that an embedding model or a reranker would ignore."""
    for each in given_options(options, type(options)):
        if not Flag.of(each).pools:
            what = f"{flag_name(each)} is for a model that generates"
            raise LoadError(f"{what}, and {options.model} embeds or reranks; leave it out")
