"""Converts SmolLM2-135M-Instruct from the Hugging Face hub to a GGUF, without PyTorch.

Usage: python smollm2-gguf.py TYPE FILE    (TYPE is f32, f16 or q8_0)
"""

import json
import sys
from pathlib import Path

import gguf
import ml_dtypes  # noqa: F401  (teaches numpy bfloat16, which the weights are stored in)
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def read_json(name):
    return json.loads(Path(hf_hub_download(MODEL, name)).read_text())


def add_sizes(file, config):
    file.add_block_count(config["num_hidden_layers"])
    file.add_context_length(config["max_position_embeddings"])
    file.add_embedding_length(config["hidden_size"])
    file.add_feed_forward_length(config["intermediate_size"])
    file.add_head_count(config["num_attention_heads"])
    file.add_head_count_kv(config["num_key_value_heads"])
    file.add_layer_norm_rms_eps(config["rms_norm_eps"])
    file.add_rope_freq_base(config["rope_theta"])


def add_tokenizer(file, config):
    tokenizer = read_json("tokenizer.json")
    ids = tokenizer["model"]["vocab"]
    texts = sorted(ids, key=ids.get)
    types = [gguf.TokenType.NORMAL] * len(texts)
    for added in tokenizer["added_tokens"]:
        types[added["id"]] = gguf.TokenType.CONTROL
    file.add_tokenizer_model("gpt2")
    file.add_tokenizer_pre("smollm")
    file.add_token_list(texts)
    file.add_token_types(types)
    file.add_token_merges(tokenizer["model"]["merges"])
    file.add_bos_token_id(config["bos_token_id"])
    file.add_eos_token_id(config["eos_token_id"])
    file.add_add_bos_token(False)
    file.add_chat_template(read_json("tokenizer_config.json")["chat_template"])


def interleave_halves(weight, head_size):
    """RoPE pairs value i of a head with i + size / 2 on the hub, and 2i with 2i + 1 in llama.cpp."""
    rows = np.arange(len(weight)).reshape(-1, 2, head_size // 2)
    return weight[rows.transpose(0, 2, 1).ravel()]


def add_weights(file, config, matrix_type):
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    head_size = config["hidden_size"] // config["num_attention_heads"]
    for name, stored in load_file(hf_hub_download(MODEL, "model.safetensors")).items():
        weight = stored.astype(np.float32)
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            weight = interleave_halves(weight, head_size)
        kind = matrix_type if weight.ndim == 2 else gguf.GGMLQuantizationType.F32
        renamed = names.get_name(name, try_suffixes=[".weight"])
        file.add_tensor(renamed, gguf.quantize(weight, kind), raw_dtype=kind)


def main(type_name, path):
    config = read_json("config.json")
    file = gguf.GGUFWriter(path, "llama")
    file.add_name(MODEL.split("/")[1])
    add_sizes(file, config)
    add_tokenizer(file, config)
    add_weights(file, config, gguf.GGMLQuantizationType[type_name.upper()])
    file.write_header_to_file()
    file.write_kv_data_to_file()
    file.write_tensors_to_file()
    file.close()


if __name__ == "__main__":
    main(*sys.argv[1:])
