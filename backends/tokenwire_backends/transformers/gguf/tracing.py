"""A process that traces and checks a GGUF model, so that the server never holds torch."""

import os
import pickle
import sys
import threading
import warnings
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from tokenwire_backends.errors import LoadError, NeedsLlamaCpp, first_line, is_failed_allocation
from tokenwire_backends.loading.gguf import tokenizer
from tokenwire_backends.loading.gguf.file import GgufFile
from tokenwire_backends.runtime.sizing import default_context
from tokenwire_backends.transformers.batch import NO_ADAPTERS
from tokenwire_backends.transformers.cpu.compiler.jit import COMPILER
from tokenwire_backends.transformers.cpu.threads import set_threads
from tokenwire_backends.transformers.gguf.saved import (
    RecordingPacker,
    SavedModel,
    SavedProgram,
    save,
)
from tokenwire_backends.transformers.paged import PagedModel


def trace_model(
    file: GgufFile, context_length: int | None, predicts: bool, kv_dtype: str, threads: int
) -> bytes:
    """Return what the tokenizer is built from and the saved model, as a pickled pair."""
    # These take seconds, so they wait until this process is sure to end with the server.
    import torch
    import transformers

    from tokenwire_backends.loading.checkpoint import window_of
    from tokenwire_backends.transformers.cpu.operators import CpuOperators
    from tokenwire_backends.transformers.gguf.model import (
        load_model,
        load_prediction_layer,
        read_config,
    )
    from tokenwire_backends.transformers.loading import rope
    from tokenwire_backends.transformers.model import PackedModel
    from tokenwire_backends.transformers.prediction import HiddenStateModel, PredictionLayer
    from tokenwire_backends.transformers.verify import TRIAL_SIZES, TRIAL_TEXT, Trial

    transformers.logging.set_verbosity_error()
    torch.set_num_threads(threads)
    set_threads(threads)
    config, packer, device = read_config(file), RecordingPacker(), torch.device("cpu")
    model = load_model(file, config, packer)
    window, short_window = window_of(config), rope.short_window(config)
    context = min(context_length or default_context(window), window or sys.maxsize)
    if short_window and short_window < context:
        rope.tabulate_long_rope(model, short_window, context, device)
    else:
        short_window = None
    rope.freeze_rope(model)

    built = tokenizer.build(file)
    text_ids = tokenizer.FileTokenizer(file, built).encode(TRIAL_TEXT)
    trial = Trial(model, (), device, text_ids, quantized=kv_dtype != "float32")
    operators = partial(CpuOperators, getattr(torch, kv_dtype), device)
    packed = (HiddenStateModel if predicts else PackedModel)(model, operators(), NO_ADAPTERS, None)
    packed.patch(ExitStack())
    packed.compile()
    packed.resize(TRIAL_SIZES)
    trial.check(packed)
    prediction, failures = None, []
    if predicts:
        try:
            layer = load_prediction_layer(file, config, packer)
            prediction = _saved(PredictionLayer(layer, model, operators(), compiles=True))
        except (NotImplementedError, ValueError) as error:
            failures.append(f"this model cannot take its prediction layer: {first_line(error)}")
    versions = {"torch": str(torch.__version__), "transformers": transformers.__version__}
    saved = SavedModel(_saved(packed), prediction, failures, window, short_window, versions)
    return pickle.dumps((built, save(saved, packer)))


def _saved(model: PagedModel) -> SavedProgram:
    graph, pools = model.program.graph, (model.blocks, model.window_blocks, model.states)
    model.close()
    return SavedProgram(graph, *pools, model.can_truncate, model.hidden_size)


def _answer(path: Path, *settings: Any) -> bytes | LoadError:
    try:
        return trace_model(GgufFile(path), *settings)
    except LoadError as error:
        return error
    except Exception as error:
        why = "there is too little memory" if is_failed_allocation(error) else first_line(error)
        return NeedsLlamaCpp(why)
    finally:
        COMPILER.finish()


def _end_with_the_server() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


def main() -> None:
    """Answer the request on the standard input with the saved model, or with an error."""
    answers, sys.stdout = sys.stdout.buffer, sys.stderr
    warnings.simplefilter("ignore")  # They would break the format of the server's log.
    COMPILER.cache, *request = pickle.load(sys.stdin.buffer)
    threading.Thread(target=_end_with_the_server, daemon=True).start()
    pickle.dump(_answer(*request), answers)
    answers.flush()


if __name__ == "__main__":
    main()
