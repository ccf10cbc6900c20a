"""Tiny random models that transformers itself builds and saves, and its logits for them."""

import json

from support.tiny_models import CHATML, tiny_tokenizer

PROMISED = [
    *("llama", "qwen2", "qwen3", "qwen3_moe", "mistral", "mixtral", "gemma2", "gemma3_text"),
    *("phi3", "gpt_oss", "qwen3_5_text", "qwen3_5_moe_text"),
]
OTHERS = {
    # Two that the engine was not written for.
    "granite": {"logits_scaling": 2.0, "attention_multiplier": 0.3},
    "deepseek_v3": {
        "num_key_value_heads": 4,
        "first_k_dense_replace": 2,
        "kv_lora_rank": 32,
        "q_lora_rank": 32,
        "qk_rope_head_dim": 8,
        "qk_nope_head_dim": 16,
        "v_head_dim": 16,
    },
}


def write_architecture(folder, name, **settings):
    from warmfront.engine.torch.samples import write_sample

    write_sample(folder, name, **OTHERS.get(name, {}) | settings)
    return with_tokenizer(folder)


def with_tokenizer(folder, template=CHATML, tokenizer=None):
    (folder / "tokenizer.json").write_text(tokenizer or json.dumps(tiny_tokenizer()))
    settings = {"chat_template": template, "eos_token": "<|im_end|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def plain_logits(folder, ids):
    """A row for each token, in 32 bits."""
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
    )
    with torch.no_grad():
        return model(torch.tensor([ids]), use_cache=False).logits[0].numpy()
