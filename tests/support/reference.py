"""Plain transformers in float32, the source of expected tokens and texts."""

from collections import Counter

import torch
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast


def file_tokenizer(folder):
    """Return `tokenizer.json` as it is, where `AutoTokenizer` would apply its class's rules."""
    return PreTrainedTokenizerFast.from_pretrained(folder)


class ReferenceTokenizer:
    def __init__(self, folder):
        self.tokenizer = file_tokenizer(folder)

    def ids(self, prompt):
        """Return the tokens of a text, or of a list of messages."""
        if isinstance(prompt, str):
            return self.tokenizer(prompt).input_ids
        return self.tokenizer.apply_chat_template(prompt, add_generation_prompt=True)["input_ids"]

    def text(self, ids, *, special=False):
        return self.tokenizer.decode(ids, skip_special_tokens=not special)


class Reference(ReferenceTokenizer):
    # A token this far below the best logit still counts as greedy. In float32 on a CPU it is 0.
    tolerance = 0.0

    def __init__(self, folder, adapter=None):
        super().__init__(folder)
        self.model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()
        # In some releases SDPA ignores a soft cap.
        if getattr(self.model.config, "attn_logit_softcapping", None):
            self.model.set_attn_implementation("eager")
        if adapter:
            from peft import PeftModel

            self.model = PeftModel.from_pretrained(self.model, adapter)
        self._answers = {}

    def greedy(self, ids, max_tokens, *, near=(), **options):
        """Decode greedily. A tie within the tolerance favours `near`, the answer to check."""
        near = list(near) if self.tolerance else []

        def break_ties(so_far, scores):
            for token in near[so_far.shape[1] - len(ids) :][:1]:
                scores[0, token] += self.tolerance
            return scores

        key = repr((ids, max_tokens, near, options))
        if key not in self._answers:
            inputs = torch.tensor([ids])
            output = self.model.generate(
                input_ids=inputs,
                attention_mask=torch.ones_like(inputs),
                do_sample=False,
                max_new_tokens=max_tokens,
                logits_processor=[break_ties] if near else None,
                **options,
            )
            self._answers[key] = output[0, len(ids) :].tolist()
        return self._answers[key]

    def assert_greedy(self, prompt, tokens, max_tokens, **options):
        ids = prompt if isinstance(prompt[0], int) else self.ids(prompt)
        assert list(tokens) == self.greedy(ids, max_tokens, near=tokens, **options)

    def assert_nearly_greedy(self, ids, tokens, margin=0.5):
        """Assert that each token of a quantized model is within `margin` of the best logit."""
        rows = self.logits([*ids, *tokens])[-len(tokens) - 1 : -1]
        assert max(row.max() - row[token] for row, token in zip(rows, tokens, strict=True)) < margin

    def assert_greedy_with_penalties(
        self, ids, tokens, *, logit_bias, frequency_penalty, presence_penalty
    ):
        """Check the tokens with both penalties applied here, since transformers has neither."""
        for position, logits in enumerate(self.logits([*ids, *tokens])[len(ids) - 1 : -1].copy()):
            for token, bias in logit_bias.items():
                logits[token] += bias
            for token, count in Counter(tokens[:position]).items():
                logits[token] -= frequency_penalty * count + presence_penalty
            assert logits[tokens[position]] >= logits.max() - self.tolerance

    def logits(self, ids):
        with torch.inference_mode():
            return self.model(torch.tensor([ids])).logits[0].numpy()


def user(content):
    return [{"role": "user", "content": content}]
