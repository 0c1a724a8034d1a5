"""Plain transformers in float32: where expected tokens and texts come from."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer


class Reference:
    def __init__(self, folder):
        self.tokenizer = AutoTokenizer.from_pretrained(folder)
        self.model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()
        self._answers = {}

    def ids(self, prompt):
        """The tokens of a text, or of a list of messages."""
        if isinstance(prompt, str):
            return self.tokenizer(prompt).input_ids
        return self.tokenizer.apply_chat_template(prompt, add_generation_prompt=True)["input_ids"]

    def greedy(self, ids, max_tokens, **options):
        key = repr((ids, max_tokens, options))
        if key not in self._answers:
            inputs = torch.tensor([ids])
            output = self.model.generate(
                inputs,
                attention_mask=torch.ones_like(inputs),
                do_sample=False,
                max_new_tokens=max_tokens,
                **options,
            )
            self._answers[key] = output[0, len(ids) :].tolist()
        return self._answers[key]

    def logits(self, ids):
        with torch.inference_mode():
            return self.model(torch.tensor([ids])).logits[0].numpy()

    def text(self, ids, *, special=False):
        return self.tokenizer.decode(ids, skip_special_tokens=not special)


def user(content):
    return [{"role": "user", "content": content}]
