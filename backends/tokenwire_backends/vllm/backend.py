"""A `Backend` on vLLM's `AsyncLLM`: it sends token ids, yields deltas and aborts on cancel."""

import asyncio
import hashlib
import itertools
import logging
import os
from collections.abc import AsyncGenerator
from contextlib import aclosing
from importlib.metadata import version
from typing import Any

from pydantic import ValidationError
from vllm import SamplingParams, __version__
from vllm.inputs import tokens_input
from vllm.lora.request import LoRARequest
from vllm.platforms import current_platform
from vllm.sampling_params import RequestOutputKind, StructuredOutputsParams
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.exceptions import EngineDeadError
from vllm.v1.metrics.loggers import PrometheusStatLogger, StatLoggerBase

from tokenwire_backends.capabilities import TOKEN_CAPABILITIES, Capability
from tokenwire_backends.errors import EngineDead, LoadError, first_line
from tokenwire_backends.interface import (
    Backend,
    EngineStats,
    Job,
    ModelInfo,
    Sampling,
    Step,
    Tokenizer,
)
from tokenwire_backends.options import LoadOptions
from tokenwire_backends.vllm import parent_watch
from tokenwire_backends.vllm.arguments import (
    check_names,
    engine_arguments,
    engine_config,
    read_checkpoint,
    slot_count,
)
from tokenwire_backends.vllm.grammar import Grammars
from tokenwire_backends.vllm.outputs import to_step
from tokenwire_backends.vllm.sampling import sampling_arguments

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.5


def create(options: LoadOptions) -> Backend:
    # A fork would copy gRPC's threads and sockets into each worker.
    os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "spawn"
    os.environ.setdefault("LLGUIDANCE_LOG_LEVEL", "0")  # llguidance's warnings quote the answer.
    parent_watch.enable()
    return VllmBackend(options)


class _CacheGauge(StatLoggerBase):  # type: ignore[misc]
    """A stat logger that keeps the KV cache usage, which vLLM reports only to its loggers."""

    def __init__(self) -> None:
        self.cache_use = 0.0

    def record(self, scheduler_stats: Any, *_: Any, **__: Any) -> None:
        if scheduler_stats:
            self.cache_use = scheduler_stats.kv_cache_usage

    def log_engine_initialized(self) -> None:
        pass


class VllmBackend:
    facts: ModelInfo
    tokenizer: Tokenizer

    def __init__(self, options: LoadOptions) -> None:
        self._options = options
        self._gauge = _CacheGauge()
        # We number the requests, since two callers may send the same label and vLLM uses it as a
        # key.
        self._request_ids = map(str, itertools.count())
        self._loras = {
            name: LoRARequest(name, number, path)
            for number, (name, path) in enumerate(options.adapters.items(), 1)
        }

    async def load(self) -> None:
        await asyncio.to_thread(self._start_engine)
        # vLLM reads an adapter at its first use, where a bad one would kill the engine.
        for adapter in ("", *self._loras):
            job = Job(prompt_ids=(0,), sampling=Sampling(), max_tokens=1, adapter=adapter)
            try:
                async for _ in self.generate(job):
                    pass
            except Exception as error:
                what = f"the adapter {adapter}" if adapter else self._options.model
                raise LoadError(f"vLLM cannot run {what}; its log above has the cause") from error

    async def generate(self, job: Job) -> AsyncGenerator[Step, None]:
        arguments = sampling_arguments(job, len(self.tokenizer.vocabulary.pieces))
        if job.constraint:
            grammar = self._grammars.lark(job.constraint, job)
            arguments["structured_outputs"] = StructuredOutputsParams(grammar=grammar)
        outputs = self._engine.generate(
            tokens_input([*job.prompt_ids, *job.resumed_ids], cache_salt=_salt(job)),
            SamplingParams(**arguments, output_kind=RequestOutputKind.DELTA, skip_clone=True),
            next(self._request_ids),
            lora_request=self._loras.get(job.adapter),
        )
        try:
            async with aclosing(outputs):
                async for output in outputs:
                    step = to_step(output, job)
                    if job.constraint:
                        await self._grammars.check(job.constraint, job, step)
                    yield step
        except Exception as error:
            if isinstance(error, EngineDeadError) or self._engine.errored:
                raise EngineDead("vLLM's engine process has stopped") from error
            raise

    async def ping(self) -> EngineStats:
        """Return once vLLM's engine has answered a query, which it does between two steps.

        vLLM's own health check misses a hang.
        """
        answer = asyncio.create_task(self._engine.is_sleeping())
        try:
            while not (answer.done() or self._engine.errored):
                await asyncio.wait([answer], timeout=_POLL_SECONDS)
            if self._engine.errored or answer.exception():
                raise EngineDead("vLLM's engine process has stopped")
        finally:
            answer.cancel()
        return EngineStats(cache_use=self._gauge.cache_use)

    async def close(self) -> None:
        await asyncio.to_thread(self._engine.shutdown)

    def _start_engine(self) -> None:
        options = self._options
        if not current_platform.device_type:
            raise LoadError("vLLM finds no GPU; on a CPU, use --backend transformers or llama-cpp")
        check_names(options)
        checkpoint = read_checkpoint(options)
        # A tokenizer that we cannot use should not wait for the engine's start.
        self.tokenizer = checkpoint.tokenizer()
        self._grammars = Grammars(self.tokenizer.vocabulary, checkpoint.end_ids)
        arguments = engine_arguments(options, checkpoint)
        try:
            config = engine_config(options, arguments)
            self._engine: Any = AsyncLLM.from_vllm_config(
                config,
                stat_loggers=[lambda *_: self._gauge],
                enable_log_requests=arguments.get("enable_log_requests", False),
                disable_log_stats=arguments["disable_log_stats"],
            )
        except LoadError:
            raise
        except Exception as error:
            raise LoadError(
                f"vLLM did not start ({_cause(error)}); its log above has more"
            ) from error
        _drop_prometheus_logger(self._engine)

        # By now the engine has written the context that it fitted into the configuration.
        model, slots = config.model_config, slot_count(options, config)
        sizes = (model.max_model_len, slots, config.scheduler_config.max_num_batched_tokens)
        log.info("vLLM: context %d tokens, %d slots, %d tokens a step", *sizes)
        self.facts = checkpoint.info(
            context_length=model.max_model_len,
            max_concurrent=slots,
            capabilities=TOKEN_CAPABILITIES | {Capability.LORA},
            device=current_platform.device_type,
            quantization=model.quantization or str(model.dtype).removeprefix("torch."),
            versions={"vllm": __version__, "torch": version("torch")},
            adapters=dict.fromkeys(self._loras, 0),
            replays_sampler=False,
        )


def _cause(error: Exception) -> str:
    """Return vLLM's reason, without pydantic's wrapping and the list of all its architectures."""
    text = str(error)
    if isinstance(error, ValidationError):
        [first, *_] = error.errors()
        text = " ".join([*map(str, first["loc"]), first["msg"].removeprefix("Value error, ")])
    text = text.partition(" Supported architectures:")[0]
    return " ".join(text.split())[:300].rstrip(".") or first_line(error)


def _drop_prometheus_logger(engine: Any) -> None:
    """Remove the Prometheus logger that vLLM adds beside any other logger.

    It does work for each token, and nothing scrapes it.
    """
    loggers = engine.logger_manager.stat_loggers
    loggers[:] = [logger for logger in loggers if not isinstance(logger, PrometheusStatLogger)]


def _salt(job: Job) -> str | None:
    """Return a hash of the cache salt, since vLLM limits a salt's length and characters."""
    return hashlib.sha256(job.cache_salt.encode()).hexdigest() if job.cache_salt else None
