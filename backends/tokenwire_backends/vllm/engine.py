"""vLLM's engine process: its start, its health and its end, for any kind of model."""

import asyncio
import itertools
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from typing import Any

from pydantic import ValidationError
from vllm import __version__
from vllm.platforms import current_platform
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.exceptions import EngineDeadError
from vllm.v1.metrics.loggers import PrometheusStatLogger, StatLoggerBase

from tokenwire_backends.errors import EngineDead, LoadError, first_line
from tokenwire_backends.interface import EngineStats, ModelInfo, Tokenizer
from tokenwire_backends.loading.checkpoint import Checkpoint
from tokenwire_backends.options import LoadOptions
from tokenwire_backends.vllm.arguments import engine_config, slot_count

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.5


class _CacheGauge(StatLoggerBase):  # type: ignore[misc]
    """A stat logger that keeps the KV cache usage, which vLLM reports only to its loggers."""

    def __init__(self) -> None:
        self.cache_use = 0.0

    def record(self, scheduler_stats: Any, *_: Any, **__: Any) -> None:
        if scheduler_stats:
            self.cache_use = scheduler_stats.kv_cache_usage

    def log_engine_initialized(self) -> None:
        pass


class VllmEngine:
    facts: ModelInfo
    tokenizer: Tokenizer

    def __init__(self, options: LoadOptions, checkpoint: Checkpoint) -> None:
        self._options, self._checkpoint, self._gauge = options, checkpoint, _CacheGauge()
        # A tokenizer that we cannot use should not wait for the engine's start.
        self.tokenizer = checkpoint.tokenizer()
        # We number the requests, since two callers may send the same label and vLLM uses it as a
        # key.
        self._request_ids = map(str, itertools.count())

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

    @contextmanager
    def _noticing_death(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if isinstance(error, EngineDeadError) or self._engine.errored:
                raise EngineDead("vLLM's engine process has stopped") from error
            raise

    def _start(self, arguments: dict[str, Any], **served: Any) -> None:
        """Start the engine, and set `facts` with the fields in `served`. This blocks."""
        options = self._options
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
        self.facts = self._checkpoint.info(
            context_length=model.max_model_len,
            max_concurrent=slots,
            config_overrides=options.engine_args.get("hf_overrides") or {},
            device=current_platform.device_type,
            quantization=model.quantization or str(model.dtype).removeprefix("torch."),
            versions={"vllm": __version__, "torch": version("torch")},
            **served,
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
