"""Makes a tiny random model of each architecture that converts, and its GGUF.

Usage: python llama-tiny-models.py LLAMA_CPP_SOURCE FOLDER    (needs: torch, transformers)

The order of a key's values in llama.cpp is decided by its converter, so the real one is used.
"""

import json
import sys
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM

SOURCE, FOLDER = map(Path, sys.argv[1:])
sys.path[:0] = [str(SOURCE), str(SOURCE / "gguf-py")]

import gguf  # noqa: E402
from conversion import get_model_class  # noqa: E402

TOKENS = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
COMMON = dict(
    vocab_size=len(TOKENS), hidden_size=64, intermediate_size=32, num_hidden_layers=2,
    num_attention_heads=2, num_key_value_heads=2, max_position_embeddings=256,
    initializer_range=0.12, bos_token_id=1, eos_token_id=2, pad_token_id=0,
)
# By the name in llama.cpp: the name in transformers, and the settings. llama.cpp rotates quantized
# heads of 64, and the keys of heads of 128 in larger blocks than the values. It leaves those of 32.
MODELS = {
    "llama": ("llama", dict(head_dim=64, num_attention_heads=4)),
    "qwen2": ("qwen2", {}),
    "qwen3": ("qwen3", dict(head_dim=128, num_key_value_heads=1)),
    "qwen3moe": ("qwen3_moe", dict(
        head_dim=32, num_experts=2, num_experts_per_tok=2, moe_intermediate_size=32,
        norm_topk_prob=True,
    )),
    "gemma3": ("gemma3_text", dict(
        head_dim=64, query_pre_attn_scalar=64, num_key_value_heads=1, num_hidden_layers=7,
        sliding_window=5,
    )),
    "granite": ("granite", dict(
        attention_multiplier=0.125, embedding_multiplier=2.0, residual_multiplier=0.5,
        logits_scaling=2.0,
    )),
    "smollm3": ("smollm3", dict(num_hidden_layers=4, num_key_value_heads=1)),
}


def make(folder, model_type, settings):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **COMMON | settings))
    with torch.no_grad():
        # Norms and biases start out alike everywhere, which would hide a wrong order.
        for vector in (each for each in model.parameters() if each.ndim == 1):
            vector += 0.2 * torch.randn_like(vector)
    model.save_pretrained(folder)
    config = json.loads((folder / "config.json").read_text())
    # Published models, and so mlx-lm, have these under their older names.
    rope = config["rope_parameters"]
    config |= settings | dict(rope_theta=rope.get("full_attention", rope)["rope_theta"])
    (folder / "config.json").write_text(json.dumps(config))
    vocabulary = dict(model=dict(vocab=TOKENS), added_tokens=[])
    (folder / "tokenizer.json").write_text(json.dumps(vocabulary))
    return config


def write_vocabulary(file):
    kinds = gguf.TokenType
    file.add_tokenizer_model("llama")
    file.add_token_list(TOKENS)
    file.add_token_types([kinds.UNKNOWN, kinds.CONTROL, kinds.CONTROL] + [kinds.BYTE] * 256)


for name, (model_type, settings) in MODELS.items():
    config = make(FOLDER / name, model_type, settings)
    converter = get_model_class(config["architectures"][0])(
        FOLDER / name, gguf.LlamaFileType.ALL_F32, FOLDER / f"{name}.gguf"
    )
    converter.set_vocab = lambda: write_vocabulary(converter.gguf_writer)
    converter.write()
