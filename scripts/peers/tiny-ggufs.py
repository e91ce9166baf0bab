"""Writes the tiny models of test/fixtures/gguf, one for each kind of state that llama.cpp keeps.

Usage: python tiny-ggufs.py FOLDER    (needs: pip install gguf)

The weights are random. A token is one byte of text, and the chat template is ChatML. Sampled
greedily, a model writes printable ASCII and never stops by itself.
"""

import sys
from pathlib import Path

import gguf
import numpy as np

CONTROL = ["<s>", "</s>", "<|im_start|>", "<|im_end|>"]
SPACE = "\N{LOWER ONE EIGHTH BLOCK}"  # How SentencePiece spells one.
TOKENS = [
    ("<unk>", gguf.TokenType.UNKNOWN),
    *((text, gguf.TokenType.CONTROL) for text in CONTROL),
    *((f"<0x{byte:02X}>", gguf.TokenType.BYTE) for byte in range(256)),
    (SPACE, gguf.TokenType.NORMAL),
]
PRINTABLE = {SPACE, *(f"<0x{byte:02X}>" for byte in range(0x21, 0x7F))}
CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
FEED_FORWARD = 32


class Model:
    """One file. Shapes are given as numpy has them: outputs first, inputs last."""

    def __init__(self, folder, architecture, width, layers):
        self.width = width
        self.layers = range(layers)
        self.random = np.random.default_rng(0)
        self.file = gguf.GGUFWriter(folder / f"{architecture}.gguf", architecture)
        self.file.add_context_length(4096)
        self.file.add_embedding_length(width)
        self.file.add_block_count(layers)
        self.file.add_feed_forward_length(FEED_FORWARD)
        self.file.add_layer_norm_rms_eps(1e-5)
        self.file.add_rope_freq_base(10000.0)
        self.add_vocabulary()
        for layer in self.layers:
            self.norms(layer, width, "attn_norm", "ffn_norm")
            self.matrix(layer, "ffn_gate", FEED_FORWARD, width)
            self.matrix(layer, "ffn_up", FEED_FORWARD, width)
            self.matrix(layer, "ffn_down", width, FEED_FORWARD)

    def add_vocabulary(self):
        texts = [text for text, _ in TOKENS]
        self.file.add_tokenizer_model("llama")
        self.file.add_token_list(texts)
        self.file.add_token_types([kind for _, kind in TOKENS])
        self.file.add_token_scores([0.0] * len(TOKENS))
        self.file.add_bos_token_id(texts.index("<s>"))
        self.file.add_eos_token_id(texts.index("<|im_end|>"))
        self.file.add_add_space_prefix(False)
        self.file.add_chat_template(CHATML)
        # The embedding also gives the logits, so a token with a short row is never the likeliest.
        lengths = np.array([[0.1 if text in PRINTABLE else 0.01] for text in texts])
        rows = lengths * self.random.normal(size=(len(texts), self.width))
        self.file.add_tensor("token_embd.weight", rows.astype(np.float16))

    def vector(self, name, size, mean):
        self.file.add_tensor(name, self.random.normal(mean, 0.2, size).astype(np.float32))

    def norms(self, layer, size, *names):
        for name in names:
            self.vector(f"blk.{layer}.{name}.weight", size, mean=1)

    def matrix(self, layer, name, *shape, dtype=np.float16):
        values = self.random.normal(0, 1.5 / np.sqrt(shape[-1]), shape)
        self.file.add_tensor(f"blk.{layer}.{name}.weight", values.astype(dtype))

    def heads(self, queries, keys, size):
        self.file.add_head_count(queries)
        self.file.add_head_count_kv(keys)
        self.file.add_key_length(size)
        self.file.add_value_length(size)
        self.file.add_rope_dimension_count(size)

    def attention(self, layer, queries, keys, size):
        self.matrix(layer, "attn_q", queries * size, self.width)
        self.matrix(layer, "attn_k", keys * size, self.width)
        self.matrix(layer, "attn_v", keys * size, self.width)
        self.matrix(layer, "attn_output", self.width, queries * size)

    def write(self, last_norm="output_norm"):
        self.vector(f"{last_norm}.weight", self.width, mean=1)
        finish(self.file)


def finish(file):
    file.write_header_to_file()
    file.write_kv_data_to_file()
    file.write_tensors_to_file()
    file.close()


def llama(folder):
    """Heads of 64 values, which llama.cpp rotates when it quantizes them."""
    model = Model(folder, "llama", width=32, layers=2)
    model.heads(4, 2, 64)
    for layer in model.layers:
        model.attention(layer, 4, 2, 64)
    model.write()


def llama_lora(folder):
    """A LoRA adapter for that model, which changes only the keys of its last layer."""
    random = np.random.default_rng(1)
    file = gguf.GGUFWriter(folder / "llama-lora.gguf", "llama")
    file.add_type(gguf.GGUFType.ADAPTER)
    file.add_string(gguf.Keys.Adapter.TYPE, "lora")
    for name, shape in (("lora_a", (4, 32)), ("lora_b", (2 * 64, 4))):
        values = random.normal(0, 0.1, shape).astype(np.float32)
        file.add_tensor(f"blk.1.attn_k.weight.{name}", values)
    finish(file)


def qwen2(folder):
    """Biases, and heads too small to be rotated."""
    model = Model(folder, "qwen2", width=64, layers=2)
    model.heads(2, 2, 32)
    for layer in model.layers:
        model.attention(layer, 2, 2, 32)
        for name in "qkv":
            model.vector(f"blk.{layer}.attn_{name}.bias", 64, mean=0)
    model.write()


def qwen3(folder):
    """Heads of 128 values, so that keys and values are rotated in blocks of different sizes."""
    model = Model(folder, "qwen3", width=32, layers=2)
    model.heads(2, 2, 128)
    for layer in model.layers:
        model.attention(layer, 2, 2, 128)
        model.norms(layer, 128, "attn_q_norm", "attn_k_norm")
    model.write()


def gemma3(folder):
    """Five layers with a sliding window, then a full one."""
    model = Model(folder, "gemma3", width=32, layers=6)
    model.heads(2, 1, 64)
    model.file.add_sliding_window(32)
    for layer in model.layers:
        model.attention(layer, 2, 1, 64)
        model.norms(layer, 64, "attn_q_norm", "attn_k_norm")
        model.norms(layer, model.width, "post_attention_norm", "post_ffw_norm")
    model.write()


def deepseek2(folder):
    """Latent attention: a token keeps one row of 64 latent values and 32 for RoPE."""
    heads, latent, rope, plain, rank = 2, 64, 32, 32, 32
    model = Model(folder, "deepseek2", width=32, layers=2)
    model.file.add_head_count(heads)
    model.file.add_head_count_kv(1)
    model.file.add_key_length(latent + rope)
    model.file.add_value_length(latent)
    model.file.add_key_length_mla(plain + rope)
    model.file.add_value_length_mla(plain)
    model.file.add_rope_dimension_count(rope)
    model.file.add_q_lora_rank(rank)
    model.file.add_kv_lora_rank(latent)
    # No layer has experts, but llama.cpp asks about them.
    model.file.add_leading_dense_block_count(len(model.layers))
    model.file.add_expert_count(2)
    model.file.add_expert_used_count(1)
    model.file.add_expert_shared_count(1)
    model.file.add_expert_feed_forward_length(FEED_FORWARD)
    for layer in model.layers:
        model.norms(layer, rank, "attn_q_a_norm")
        model.norms(layer, latent, "attn_kv_a_norm")
        model.matrix(layer, "attn_q_a", rank, model.width)
        model.matrix(layer, "attn_q_b", heads * (plain + rope), rank)
        model.matrix(layer, "attn_kv_a_mqa", latent + rope, model.width)
        model.matrix(layer, "attn_k_b", heads, latent, plain)
        model.matrix(layer, "attn_v_b", heads, plain, latent)
        model.matrix(layer, "attn_output", model.width, heads * plain)
    model.write()


def lfm2(folder):
    """A hybrid: convolutions, which keep a recurrent state, take turns with attention."""
    taps = 3
    model = Model(folder, "lfm2", width=64, layers=4)
    model.heads(2, [layer % 2 for layer in model.layers], 32)
    model.file.add_shortconv_l_cache(taps)
    for layer in model.layers:
        if layer % 2:
            model.attention(layer, 2, 1, 32)
            model.norms(layer, 32, "attn_q_norm", "attn_k_norm")
        else:
            model.matrix(layer, "shortconv.conv", model.width, taps, dtype=np.float32)
            model.matrix(layer, "shortconv.in_proj", 3 * model.width, model.width)
            model.matrix(layer, "shortconv.out_proj", model.width, model.width)
    model.write(last_norm="token_embd_norm")


if __name__ == "__main__":
    for make in (llama, llama_lora, qwen2, qwen3, gemma3, deepseek2, lfm2):
        make(Path(sys.argv[1]))
