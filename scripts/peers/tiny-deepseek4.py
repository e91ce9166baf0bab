"""Writes deepseek4.gguf, a tiny random DeepSeek-V4, in the manner of tiny-ggufs.py.

Usage: python tiny-deepseek4.py FOLDER    (needs: pip install gguf)
"""

import importlib
import sys
from pathlib import Path

import numpy as np

tiny = importlib.import_module("tiny-ggufs")

WIDTH, HEADS, HEAD, INDEX_HEAD, RANK, COPIES, EXPERTS = 32, 2, 32, 64, 32, 4, 2
# How many tokens a compressed row of each layer stands for.
RATIOS = [4, 128]
SETTINGS = {
    "rope.dimension_count": 16, "attention.head_count": HEADS, "attention.head_count_kv": 1,
    "attention.key_length": HEAD, "attention.value_length": HEAD, "attention.q_lora_rank": RANK,
    "attention.sliding_window": 16, "attention.output_group_count": 1,
    "attention.output_lora_rank": RANK, "attention.compress_rope_freq_base": 160000.0,
    "attention.compress_ratios": RATIOS, "attention.indexer.head_count": HEADS,
    "attention.indexer.key_length": INDEX_HEAD, "attention.indexer.top_k": 8,
    "expert_count": EXPERTS, "expert_used_count": 1, "expert_shared_count": 1,
    "expert_feed_forward_length": tiny.FEED_FORWARD, "expert_weights_scale": 1.0,
    "expert_weights_norm": True, "expert_gating_func": 4, "swiglu_clamp_exp": 10.0,
    "hyper_connection.count": COPIES, "hyper_connection.sinkhorn_iterations": 2,
    "hyper_connection.epsilon": 1e-6, "hash_layer_count": 0,
}


class Model(tiny.Model):
    def matrix(self, layer, name, *shape):
        # Each feed-forward block of the base class serves as the shared expert.
        shared = "_shexp" if name in ("ffn_gate", "ffn_up", "ffn_down") else ""
        super().matrix(layer, name + shared, *shape, dtype=np.float32)

    def connection(self, name, outputs, scales):
        self.vector(f"{name}_fn.weight", (outputs, COPIES * WIDTH), mean=0)
        self.vector(f"{name}_base.weight", outputs, mean=0)
        self.vector(f"{name}_scale.weight", scales, mean=1)

    def compressor(self, layer, name, ratio, head):
        width = 2 * head if ratio == 4 else head
        self.matrix(layer, f"{name}_kv", width, WIDTH)
        self.matrix(layer, f"{name}_gate", width, WIDTH)
        self.matrix(layer, f"{name}_ape", ratio, width)
        self.norms(layer, head, f"{name}_norm")


model = Model(Path(sys.argv[1]), "deepseek4", WIDTH, len(RATIOS))
file = model.file
adders = {int: file.add_uint32, float: file.add_float32, bool: file.add_bool, list: file.add_array}
for key, value in SETTINGS.items():
    adders[type(value)](f"deepseek4.{key}", value)
model.vector("output.weight", (len(tiny.TOKENS), WIDTH), mean=0)
model.connection("output_hc", COPIES, 1)
for layer, ratio in enumerate(RATIOS):
    model.norms(layer, RANK, "attn_q_a_norm")
    model.norms(layer, HEAD, "attn_kv_a_norm")
    model.norms(layer, HEADS, "attn_sinks")
    model.matrix(layer, "attn_q_a", RANK, WIDTH)
    model.matrix(layer, "attn_q_b", HEADS * HEAD, RANK)
    model.matrix(layer, "attn_kv", HEAD, WIDTH)
    model.matrix(layer, "attn_output_a", RANK, HEADS * HEAD)
    model.matrix(layer, "attn_output_b", WIDTH, RANK)
    for block in ("attn", "ffn"):
        model.connection(f"blk.{layer}.hc_{block}", (2 + COPIES) * COPIES, 3)
    model.compressor(layer, "attn_compressor", ratio, HEAD)
    if ratio == 4:
        model.compressor(layer, "indexer_compressor", ratio, INDEX_HEAD)
        model.matrix(layer, "indexer.proj", HEADS, WIDTH)
        model.matrix(layer, "indexer.attn_q_b", HEADS * INDEX_HEAD, RANK)
    model.matrix(layer, "ffn_gate_inp", EXPERTS, WIDTH)
    model.vector(f"blk.{layer}.exp_probs_b.bias", EXPERTS, mean=0)
    model.matrix(layer, "ffn_gate_exps", EXPERTS, tiny.FEED_FORWARD, WIDTH)
    model.matrix(layer, "ffn_up_exps", EXPERTS, tiny.FEED_FORWARD, WIDTH)
    model.matrix(layer, "ffn_down_exps", EXPERTS, WIDTH, tiny.FEED_FORWARD)
model.write()
