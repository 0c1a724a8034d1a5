"""A tiny Qwen 3.5 with a layer for multi-token prediction, trained on a toy language.

The layer's formula is written here as llama.cpp's `qwen35.cpp` has it.
"""

import copy
import shutil

import torch
from safetensors.torch import load_file, save_file
from torch.nn.functional import cross_entropy
from transformers import AutoConfig, AutoModelForCausalLM

from tests.support.tiny_models import VOCAB_SIZE

FIRST, WORDS = 300, 16
_SETTINGS = {
    "vocab_size": VOCAB_SIZE,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "full_attention_interval": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "max_position_embeddings": 256,
    "mtp_num_hidden_layers": 1,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 50_000.0,
        "partial_rotary_factor": 0.25,
        "mrope_section": [3, 3, 2],
    },
}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_EXPERTS |= {"shared_expert_intermediate_size": 32}


def sentence(first, second, length):
    """Each word follows from the one two places back, so a draft needs both inputs of the layer."""
    words = [first, second]
    while len(words) < length:
        words.append((words[-2] + 5) % WORDS)
    return [FIRST + word for word in words]


class Layer(torch.nn.Module):
    def __init__(self, config):
        super().__init__()
        config = copy.deepcopy(config)
        config.num_hidden_layers, config.layer_types = 1, ["full_attention"]
        self.body = AutoModelForCausalLM.from_config(config)
        width, norm = config.hidden_size, type(self.body.model.norm)
        self.pre_fc_norm_embedding, self.pre_fc_norm_hidden = norm(width), norm(width)
        self.fc = torch.nn.Linear(2 * width, width, bias=False)

    def forward(self, embedded, hidden):
        both = [self.pre_fc_norm_embedding(embedded), self.pre_fc_norm_hidden(hidden)]
        return self.body.model(inputs_embeds=self.fc(torch.cat(both, -1)), use_cache=False)[0]


def train(folder, tokenizer_folder, *, experts, steps):
    """Save the checkpoint, and return the model and its layer."""
    torch.manual_seed(0)
    kind, settings = ("qwen3_5_moe_text", _EXPERTS) if experts else ("qwen3_5_text", {})
    config = AutoConfig.for_model(kind, **copy.deepcopy(_SETTINGS), **settings)
    model, layer = AutoModelForCausalLM.from_config(config), Layer(config)
    optimizer = torch.optim.Adam([*model.parameters(), *layer.parameters()], lr=5e-3)
    for _ in range(steps):
        ids = torch.tensor([sentence(*pair, 28) for pair in torch.randint(WORDS, (12, 2)).tolist()])
        states = [model.model(ids, use_cache=False)[0][:, 1:]]
        for depth in (2, 3):  # The layer also learns to go on from its own state.
            states.append(layer(model.model.embed_tokens(ids[:, depth:]), states[-1][:, :-1]))
        pairs = ((model.lm_head(s[:, :-1]).mT, ids[:, n:]) for n, s in enumerate(states, 2))
        optimizer.zero_grad()
        sum(cross_entropy(*pair) for pair in pairs).backward()
        optimizer.step()
    shutil.copytree(tokenizer_folder, folder)
    layer.body.save_pretrained(folder)  # This gives the experts their published names.
    body = load_file(folder / "model.safetensors")
    own = {name: each for name, each in layer.state_dict().items() if "body" not in name}
    own |= {name[6:]: each for name, each in body.items() if ".layers" in name or ".norm" in name}
    model.save_pretrained(folder)
    weights = load_file(folder / "model.safetensors") | {f"mtp.{k}": v for k, v in own.items()}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return model.eval(), layer.eval()
