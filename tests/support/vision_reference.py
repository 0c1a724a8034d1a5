"""How each engine's own library answers a chat with images, with one sequence and no cache."""

import ctypes
from contextlib import contextmanager
from io import BytesIO

import numpy as np
import torch
import transformers
from PIL import Image
from transformers import AutoImageProcessor, AutoModelForImageTextToText

from tests.support.reference import file_tokenizer
from tokenwire_backends.loading.sources import read_json


def _split(messages):
    """Return the messages as templates take them, and their images."""
    images = []

    def part(item):
        if isinstance(item, str):
            return {"type": "text", "text": item}
        images.append(Image.open(BytesIO(item)).convert("RGB"))
        return {"type": "image"}

    def parts(content):
        return list(map(part, [content] if isinstance(content, str) else content))

    return [message | {"content": parts(message["content"])} for message in messages], images


class VisionReference:
    """Plain transformers in float32."""

    def __init__(self, folder):
        self.model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32).eval()
        self.tokenizer = file_tokenizer(folder)
        settings = read_json(folder / "processor_config.json")
        kind = getattr(transformers, settings.pop("processor_class"))
        # The parts for video need torchvision.
        unchecked = {"check_argument_for_proper_class": lambda *_: None}
        parts = dict.fromkeys(kind.get_attributes()) | {"tokenizer": self.tokenizer}
        parts["image_processor"] = AutoImageProcessor.from_pretrained(folder)
        self.processor = type(kind.__name__, (kind,), unchecked)(**parts, **settings)
        self._template = read_json(folder / "chat_template.json").get("chat_template")

    def inputs(self, messages):
        messages, images = _split(messages)
        text = self.tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, tokenize=False, chat_template=self._template
        )
        options = {"return_tensors": "pt", "add_special_tokens": False}
        return self.processor(text=[text], images=[images] if images else None, **options)

    def ids(self, messages):
        return self.inputs(messages)["input_ids"][0].tolist()

    def logprobs(self, messages, answer):
        """Return the row from which each token of the answer is drawn by `generate`."""
        inputs = self.inputs(messages)
        start = inputs["input_ids"].shape[1]
        output = self.model.generate(
            **inputs,
            do_sample=False,
            max_new_tokens=len(answer),
            prefix_allowed_tokens_fn=lambda _, ids: [answer[len(ids) - start]],
            output_logits=True,
            return_dict_in_generate=True,
        )
        return torch.cat(output.logits).log_softmax(-1).numpy()


class MtmdReference:
    """llama.cpp's own helpers in float32, for the template of the tiny models."""

    def __init__(self, model_path, mmproj):
        import llama_cpp as api
        from llama_cpp import mtmd_cpp as mtmd

        self._api, self._mtmd = api, mtmd
        self._model = api.llama_model_load_from_file(
            bytes(model_path), api.llama_model_default_params()
        )
        parameters = api.llama_context_default_params()
        parameters.n_ctx, parameters.n_threads, parameters.n_threads_batch = 2048, 1, 1
        parameters.type_k = parameters.type_v = api.GGML_TYPE_F32
        parameters.flash_attn_type = api.LLAMA_FLASH_ATTN_TYPE_DISABLED
        self._context = api.llama_init_from_model(self._model, parameters)
        parameters = mtmd.mtmd_context_params_default()
        parameters.n_threads, parameters.flash_attn_type = 1, api.LLAMA_FLASH_ATTN_TYPE_DISABLED
        self._encoder = mtmd.mtmd_init_from_file(bytes(mmproj), self._model, parameters)

    def logprobs(self, messages, answer):
        api, context, position = self._api, self._context, ctypes.c_int32()
        api.llama_memory_clear(api.llama_get_memory(context), True)
        with self._chunks(messages) as chunks:
            arguments = (self._encoder, context, chunks, 0, 0, 512, True, position)
            assert self._mtmd.mtmd_helper_eval_chunks(*arguments) == 0
        size, rows = api.llama_vocab_n_tokens(api.llama_model_get_vocab(self._model)), []
        batch = api.llama_batch_ext_init(context)
        for token in answer:
            rows.append(np.array(api.llama_get_logits_ith(context, -1)[:size], np.float64))
            api.llama_batch_ext_clear(batch)
            api.llama_batch_ext_add_token(batch, 0, token)
            api.llama_batch_ext_set_pos(batch, 0, position)
            api.llama_batch_ext_set_output_logits(batch, 0, True)
            assert api.llama_process(context, api.LLAMA_PROCESS_TYPE_DECODE, batch) == 0
            position.value += 1
        api.llama_batch_ext_free(batch)
        return np.array([row - np.logaddexp.reduce(row) for row in rows])

    @contextmanager
    def _chunks(self, messages):
        mtmd, (messages, images) = self._mtmd, _split(messages)
        turns = (
            f"<|im_start|>{message['role']}\n"
            + "".join(part.get("text", "<__media__>") for part in message["content"])
            + "<|im_end|>\n"
            for message in messages
        )
        prompt = "".join([*turns, "<|im_start|>assistant\n"]).encode()
        pixels = (
            np.array(image).ctypes.data_as(ctypes.POINTER(ctypes.c_uint8)) for image in images
        )
        bitmaps = [mtmd.mtmd_bitmap_init(*i.size, p) for i, p in zip(images, pixels, strict=True)]
        chunks, text = (
            mtmd.mtmd_input_chunks_init(),
            mtmd.mtmd_input_text(prompt, len(prompt), 0, 1),
        )
        listed = (mtmd.mtmd_bitmap_p_ctypes * len(bitmaps))(*bitmaps)
        assert mtmd.mtmd_tokenize(self._encoder, chunks, text, listed, len(bitmaps)) == 0
        yield chunks
        mtmd.mtmd_input_chunks_free(chunks)


def assert_own_answer(reference, messages, answer, tolerance=1e-3):
    """Assert that a greedy answer with logprobs has the reference's tokens and values."""
    rows = reference.logprobs(messages, list(answer.token_ids))
    assert list(answer.token_ids) == rows.argmax(1).tolist()
    actual = [each.logprob for each in answer.logprobs]
    np.testing.assert_allclose(actual, rows.max(1), atol=tolerance)
