"""The architectures that are tested on transformers, and the execution path of each on a CPU.

`tests/models/test_transformers_families.py` checks each row on a tiny model with random weights.
"""

from typing import NamedTuple


class Family(NamedTuple):
    model_type: str  # This is the name in `config.json`.
    name: str
    path: str
    recurrent: bool = False  # It has layers with a recurrent state.
    multimodal: bool = False  # Its checkpoint has a vision tower, but no processor for images.
    latent_layers: int = 0  # This many layers of its tiny model have multi-head latent attention.


FAMILIES = (
    Family("llama", "Llama 2 and 3", "compiled"),
    Family("mistral", "Mistral", "compiled"),
    Family("qwen2", "Qwen 2", "compiled"),
    Family("qwen3", "Qwen 3", "compiled"),
    Family("gemma2", "Gemma 2", "compiled"),
    Family("gemma3_text", "Gemma 3", "compiled"),
    Family("phi3", "Phi-3", "compiled"),
    Family("glm4", "GLM-4", "compiled"),
    Family("granite", "Granite 3", "compiled"),
    Family("olmo2", "OLMo 2", "compiled"),
    Family("cohere", "Command R", "compiled"),
    Family("smollm3", "SmolLM3", "compiled"),
    Family("gpt2", "GPT-2", "compiled"),
    Family("gpt_neox", "GPT-NeoX", "compiled"),
    Family("gemma3n_text", "Gemma 3n", "compiled"),
    Family("gemma4_text", "Gemma 4", "compiled"),
    Family("mixtral", "Mixtral", "compiled"),
    Family("qwen3_moe", "Qwen 3 MoE", "compiled"),
    Family("gpt_oss", "gpt-oss", "compiled"),
    Family("llama4_text", "Llama 4", "compiled"),
    Family("deepseek_v2", "DeepSeek V2", "compiled", latent_layers=2),
    Family("deepseek_v3", "DeepSeek V3", "compiled", latent_layers=2),
    Family("glm4_moe_lite", "GLM-4.7-Flash", "compiled", latent_layers=2),
    Family("minicpm3", "MiniCPM3", "compiled", latent_layers=2),
    Family("youtu", "Youtu", "compiled", latent_layers=2),
    Family("axk1", "A.X K1", "compiled", latent_layers=2),
    Family("longcat_flash", "LongCat-Flash", "uncompiled", latent_layers=2),
    Family("qwen3_5_text", "Qwen 3.5", "compiled", recurrent=True),
    Family("qwen3_5_moe_text", "Qwen 3.5 MoE", "compiled", recurrent=True),
    Family("qwen3_next", "Qwen3-Next", "compiled", recurrent=True),
    Family("granitemoehybrid", "Granite 4 H", "compiled", recurrent=True),
    Family("lfm2", "LFM2", "compiled", recurrent=True),
    Family("lfm2_moe", "LFM2 MoE", "compiled", recurrent=True),
    Family("nemotron_h", "Nemotron H", "compiled", recurrent=True),
    Family("falcon_h1", "Falcon H1", "compiled", recurrent=True),
    Family("bamba", "Bamba", "compiled", recurrent=True),
    Family("jamba", "Jamba", "compiled", recurrent=True),
    Family("olmo_hybrid", "OLMo Hybrid", "compiled", recurrent=True),
    Family("kimi_linear", "Kimi Linear", "compiled", recurrent=True, latent_layers=1),
    Family("bailing_hybrid", "Bailing Hybrid", "compiled", recurrent=True, latent_layers=1),
    Family("mamba", "Mamba", "compiled", recurrent=True),
    Family("mamba2", "Mamba 2", "compiled", recurrent=True),
    Family("falcon_mamba", "Falcon Mamba", "compiled", recurrent=True),
    Family("rwkv", "RWKV-4", "serial", recurrent=True),
    Family("bloom", "BLOOM", "serial"),
    Family("mistral3", "Mistral 3", "compiled", multimodal=True),
    Family("qwen2_5_vl", "Qwen2.5-VL", "compiled", multimodal=True),
    Family("qwen3_vl", "Qwen3-VL", "compiled", multimodal=True),
    Family("gemma3", "Gemma 3", "compiled", multimodal=True),
    Family("smolvlm", "SmolVLM", "compiled", multimodal=True),
    Family("gemma4", "Gemma 4", "compiled", multimodal=True),
    Family("llama4", "Llama 4", "compiled", multimodal=True),
    Family("qwen3_5", "Qwen 3.5", "compiled", recurrent=True, multimodal=True),
    Family("lfm2_vl", "LFM2-VL", "compiled", recurrent=True, multimodal=True),
)
