"""A `PoolingBackend` on vLLM's `AsyncLLM.encode`."""

import asyncio
from collections.abc import Sequence
from typing import Any

import numpy as np
from vllm import PoolingParams
from vllm.config import PoolerConfig
from vllm.inputs import tokens_input

from tokenwire_backends.errors import LoadError
from tokenwire_backends.loading.checkpoint import Checkpoint
from tokenwire_backends.options import LoadOptions, refuse_generation_options
from tokenwire_backends.pooling import PoolingInput, Vectors, pooling_capabilities
from tokenwire_backends.runtime.pooling_engine import (
    CPU_BATCH_TOKENS,
    GPU_BATCH_TOKENS,
    pooling_context,
)
from tokenwire_backends.vllm.arguments import engine_arguments
from tokenwire_backends.vllm.engine import VllmEngine

_POOLING_TYPES: dict[tuple[str, ...], str] = {
    ("cls",): "CLS",
    ("mean",): "MEAN",
    ("lasttoken",): "LAST",
}


class VllmPooler(VllmEngine):
    def __init__(self, options: LoadOptions, checkpoint: Checkpoint) -> None:
        super().__init__(options, checkpoint)
        refuse_generation_options(options)
        assert checkpoint.pooling
        self._files = files = checkpoint.pooling
        files.check_for_native_engine("vLLM")
        if files.modules.score_tokens:
            what = f"vLLM cannot score with the LogitScore module of {options.model}"
            raise LoadError(f"{what}; use --backend transformers")
        self._task = "embed" if files.modes else "classify"
        self.pooling = files.info(width=1)  # The first output tells the real width.

    async def load(self) -> None:
        await asyncio.to_thread(self._start_engine)
        outputs = await self.pool([PoolingInput([0], 1)])
        self.pooling = self._files.info(width=outputs.shape[1])

    async def pool(self, inputs: Sequence[PoolingInput]) -> Vectors:
        outputs = await asyncio.gather(*map(self._pool_one, inputs), return_exceptions=True)
        with self._noticing_death():
            if error := next((each for each in outputs if isinstance(each, BaseException)), None):
                raise error
        return np.array(outputs, np.float32)

    async def _pool_one(self, one: PoolingInput) -> Any:
        typed = one.first_type_tokens < len(one.token_ids)
        parameters = PoolingParams(
            task=self._task,
            use_activation=False,
            extra_kwargs={"compressed_token_type_ids": one.first_type_tokens} if typed else None,
        )
        prompt = tokens_input(list(one.token_ids))
        outputs = self._engine.encode(prompt, parameters, next(self._request_ids))
        *_, last = [output async for output in outputs]
        return last.outputs.data.float().numpy()

    def _start_engine(self) -> None:
        options, checkpoint, files = self._options, self._checkpoint, self._files
        arguments = engine_arguments(options, checkpoint) | {
            "runner": "pooling",
            "pooler_config": PoolerConfig(seq_pooling_type=_POOLING_TYPES.get(files.modes)),
            "max_model_len": pooling_context(options, checkpoint.window, files.trained_length),
            "max_num_seqs": options.batch_inputs,
            # These calls have no salt, so a shared prefix would show one caller another's text.
            "enable_prefix_caching": False,
            **options.engine_args,
        }
        self._start(arguments, capabilities=pooling_capabilities(self.pooling))
        self.batch_tokens = CPU_BATCH_TOKENS if self.facts.device == "cpu" else GPU_BATCH_TOKENS
