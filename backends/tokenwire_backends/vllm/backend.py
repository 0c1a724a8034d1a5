"""A `Backend` on vLLM's `AsyncLLM`: it sends token ids, yields deltas and aborts on cancel."""

import asyncio
import hashlib
import logging
import os
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace
from typing import Any

from vllm import SamplingParams
from vllm.inputs import tokens_input
from vllm.lora.request import LoRARequest
from vllm.platforms import current_platform
from vllm.sampling_params import RequestOutputKind, StructuredOutputsParams

from tokenwire_backends.capabilities import TOKEN_CAPABILITIES, Capability
from tokenwire_backends.errors import LoadError, first_line
from tokenwire_backends.interface import (
    Engine,
    EngineStats,
    Job,
    Sampling,
    Step,
)
from tokenwire_backends.loading.checkpoint import Checkpoint
from tokenwire_backends.options import LoadOptions
from tokenwire_backends.vllm import parent_watch
from tokenwire_backends.vllm.arguments import (
    check_names,
    engine_arguments,
    read_checkpoint,
)
from tokenwire_backends.vllm.engine import VllmEngine
from tokenwire_backends.vllm.grammar import Grammars
from tokenwire_backends.vllm.outputs import lacks_prompt_logprobs, to_step
from tokenwire_backends.vllm.pooling import VllmPooler
from tokenwire_backends.vllm.sampling import check_bans, sampling_arguments
from tokenwire_backends.vllm.vision import VllmVision

log = logging.getLogger(__name__)


def create(options: LoadOptions) -> Engine:
    # A fork would copy gRPC's threads and sockets into each worker.
    os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "spawn"
    os.environ.setdefault("LLGUIDANCE_LOG_LEVEL", "0")  # llguidance's warnings quote the answer.
    parent_watch.enable()
    if not current_platform.device_type:
        raise LoadError("vLLM finds no GPU; on a CPU, use --backend transformers or llama-cpp")
    check_names(options)
    checkpoint = read_checkpoint(options)
    check_bans(options.model, checkpoint.decoding.bans)
    return (VllmPooler if checkpoint.pooling else VllmBackend)(options, checkpoint)


class VllmBackend(VllmEngine):
    def __init__(self, options: LoadOptions, checkpoint: Checkpoint) -> None:
        super().__init__(options, checkpoint)
        self._grammars = Grammars(self.tokenizer.vocabulary, checkpoint.end_ids)
        self._vision: VllmVision | None = None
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
        # vLLM would read no cached prefix for a job with prompt logprobs. One that wants only the
        # last of them tries the cache first, and runs again if that has covered too much.
        skips = (False, True) if job.prompt_logprobs_from > 1 else (None,)
        ids = [*job.prompt_ids, *job.resumed_ids]
        prompt = tokens_input(ids, cache_salt=_salt(job))
        if self._vision and job.images:
            prompt = await self._vision.prompt(job, ids, _salt(job))
        with self._noticing_death():
            for skip in skips:
                outputs = self._outputs(job, prompt, **arguments, skip_reading_prefix_cache=skip)
                async with aclosing(outputs):
                    async for output in outputs:
                        if skip is False and lacks_prompt_logprobs(output, job):
                            break
                        step = to_step(output, job)
                        if job.constraint:
                            await self._grammars.check(job.constraint, job, step)
                        yield step
                    else:
                        return

    def _outputs(self, job: Job, prompt: Any, **arguments: Any) -> Any:
        return self._engine.generate(
            prompt,
            SamplingParams(**arguments, output_kind=RequestOutputKind.DELTA, skip_clone=True),
            next(self._request_ids),
            lora_request=self._loras.get(job.adapter),
        )

    async def ping(self) -> EngineStats:
        stats = await super().ping()
        return replace(stats, encoded_images=self._vision.cache.misses) if self._vision else stats

    def _start_engine(self) -> None:
        """A model whose image encoder cannot be used still serves text."""
        options = self._options
        images = bool(self._checkpoint.image_processing)
        if not images or options.engine_args.get("language_model_only"):
            self._start_with(images=False)
            return
        try:
            self._start_with(images=True)
        except LoadError as error:
            log.warning("this model cannot take images: %s", error)
            self._start_with(images=False)
        else:
            try:
                vision = VllmVision(
                    self._engine, self.tokenizer, cached=not options.no_prefix_cache
                )
                vision.layout(256, 64)
                self._vision = vision
            except Exception as error:
                log.warning("this model cannot take images: %s", first_line(error))
        fallbacks = () if self._vision else ("images",)
        self.facts = replace(self.facts, vision=self._vision, fallbacks=fallbacks)

    def _start_with(self, *, images: bool) -> None:
        self._start(
            engine_arguments(self._options, self._checkpoint, images=images),
            capabilities=TOKEN_CAPABILITIES | {Capability.LORA},
            adapters=dict.fromkeys(self._loras, 0),
            replays_sampler=False,
        )


def _salt(job: Job) -> str | None:
    """Return a hash of the cache salt, since vLLM limits a salt's length and characters."""
    return hashlib.sha256(job.cache_salt.encode()).hexdigest() if job.cache_salt else None
