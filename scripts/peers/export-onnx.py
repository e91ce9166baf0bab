"""Exports a Llama-family model from the Hugging Face hub as a folder that transformers.js loads.

Usage: python export-onnx.py MODEL FOLDER

The graph is the fastest that ONNX Runtime has for the CPU: fused attention with rotary embedding,
fused normalization, one product for Q, K and V, and logits for the last position only.
"""

import json
import shutil
import sys
from pathlib import Path

import ml_dtypes  # noqa: F401  (teaches numpy bfloat16, which the weights are stored in)
import numpy as np
import onnx
from huggingface_hub import hf_hub_download
from onnx import TensorProto, helper, numpy_helper
from safetensors.numpy import load_file

COPIED = ["config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"]
VARIANTS = {"model.onnx": np.float32, "model_fp16.onnx": np.float16}
CONTRIB = "com.microsoft"


class Exporter:
    """Builds one graph. Methods take and give the names of its values."""

    def __init__(self, config, weights, dtype):
        self.config = config
        self.weights = weights
        self.dtype = dtype
        self.head_dim = config["hidden_size"] // config["num_attention_heads"]
        self.model = helper.make_model(
            helper.make_graph([], "decoder", [], []),
            opset_imports=[helper.make_opsetid("", 21), helper.make_opsetid(CONTRIB, 1)],
            ir_version=10,
        )
        self.graph = self.model.graph

    def constant(self, values, dtype=None):
        name = f"constant.{len(self.graph.initializer)}"
        array = np.asarray(values).astype(dtype or self.dtype)
        self.graph.initializer.append(numpy_helper.from_array(array, name))
        return name

    def weight(self, name):
        return self.weights[f"model.{name}.weight"]

    def node(self, op, inputs, more_outputs=(), **attributes):
        name = f"{op}.{len(self.graph.node)}"
        self.graph.node.append(helper.make_node(op, inputs, [name, *more_outputs], **attributes))
        return name

    def declare(self, where, name, shape, dtype=None):
        element = helper.np_dtype_to_tensor_dtype(np.dtype(dtype or self.dtype))
        where.append(helper.make_tensor_value_info(name, element, shape))
        return name

    def linear(self, x, *names):
        matrix = np.concatenate([self.weight(name) for name in names]).T
        return self.node("MatMul", [x, self.constant(matrix)])

    def add_and_normalize(self, residual, update, name):
        """The normalized sum, and the sum."""
        scale = self.constant(self.weight(name))
        epsilon = self.config["rms_norm_eps"]
        if update is None:
            normal = self.node("SimplifiedLayerNormalization", [residual, scale], epsilon=epsilon)
            return normal, residual
        total = f"{name}.sum"
        normal = self.node(
            "SkipSimplifiedLayerNormalization",
            [residual, update, scale],
            ["", "", total],
            domain=CONTRIB,
            epsilon=epsilon,
        )
        return normal, total

    def positions(self, mask):
        """What every attention takes after its past: lengths, and the rotary tables."""
        lengths = self.node("ReduceSum", [mask, self.constant([1], np.int64)], keepdims=0)
        last = self.node("Sub", [lengths, self.constant(1, np.int64)])
        width = self.node("Gather", [self.node("Shape", [mask]), self.constant(1, np.int64)])
        rates = self.config["rope_theta"] ** (-np.arange(0, self.head_dim, 2) / self.head_dim)
        angles = np.outer(np.arange(self.config["max_position_embeddings"]), rates)
        return [
            self.node("Cast", [last], to=TensorProto.INT32),
            self.node("Cast", [width], to=TensorProto.INT32),
            self.constant(np.cos(angles)),
            self.constant(np.sin(angles)),
        ]

    def state(self, where, prefix, length):
        shape = ["batch_size", self.config["num_key_value_heads"], length, self.head_dim]
        return [self.declare(where, f"{prefix}.{plane}", shape) for plane in ("key", "value")]

    def attention(self, x, layer, positions):
        name = f"layers.{layer}.self_attn"
        past = self.state(self.graph.input, f"past_key_values.{layer}", "past_sequence_length")
        present = self.state(self.graph.output, f"present.{layer}", "total_sequence_length")
        packed = self.linear(x, f"{name}.q_proj", f"{name}.k_proj", f"{name}.v_proj")
        attended = self.node(
            "GroupQueryAttention",
            [packed, "", "", *past, *positions],
            present,
            domain=CONTRIB,
            num_heads=self.config["num_attention_heads"],
            kv_num_heads=self.config["num_key_value_heads"],
            do_rotary=1,
        )
        return self.linear(attended, f"{name}.o_proj")

    def feed_forward(self, x, layer):
        name = f"layers.{layer}.mlp"
        gate = self.linear(x, f"{name}.gate_proj")
        silu = self.node("Mul", [gate, self.node("Sigmoid", [gate])])
        hidden = self.node("Mul", [silu, self.linear(x, f"{name}.up_proj")])
        return self.linear(hidden, f"{name}.down_proj")

    def logits(self, x):
        """Of the last `num_logits_to_keep` positions, or of all if that is 0."""
        keep = self.declare(self.graph.input, "num_logits_to_keep", [], np.int64)
        start = self.node("Unsqueeze", [self.node("Neg", [keep]), self.constant([0], np.int64)])
        end, axis = self.constant([2**62], np.int64), self.constant([1], np.int64)
        logits = self.linear(self.node("Slice", [x, start, end, axis]), "embed_tokens")
        self.graph.node.append(helper.make_node("Identity", [logits], ["logits"]))
        self.declare(self.graph.output, "logits", ["batch_size", "kept", self.config["vocab_size"]])

    def build(self):
        inputs = self.graph.input
        ids = self.declare(inputs, "input_ids", ["batch_size", "sequence_length"], np.int64)
        mask_shape = ["batch_size", "total_sequence_length"]
        positions = self.positions(self.declare(inputs, "attention_mask", mask_shape, np.int64))
        residual = self.node("Gather", [self.constant(self.weight("embed_tokens")), ids])
        update = None
        for layer in range(self.config["num_hidden_layers"]):
            name = f"layers.{layer}"
            x, residual = self.add_and_normalize(residual, update, f"{name}.input_layernorm")
            update = self.attention(x, layer, positions)
            x, residual = self.add_and_normalize(
                residual, update, f"{name}.post_attention_layernorm"
            )
            update = self.feed_forward(x, layer)
        self.logits(self.add_and_normalize(residual, update, "norm")[0])
        return self.model


def check_supported(config):
    needed = {"model_type": "llama", "tie_word_embeddings": True, "rope_scaling": None}
    for key, value in needed.items():
        if config.get(key) != value:
            sys.exit(f"Cannot export a model whose {key} is {config.get(key)!r}")


def main(model, folder):
    config = json.loads(Path(hf_hub_download(model, "config.json")).read_text())
    check_supported(config)
    weights = load_file(hf_hub_download(model, "model.safetensors"))
    (folder / "onnx").mkdir(parents=True, exist_ok=True)
    for name in COPIED:
        shutil.copyfile(hf_hub_download(model, name), folder / name)
    for name, dtype in VARIANTS.items():
        onnx.save(Exporter(config, weights, dtype).build(), folder / "onnx" / name)


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(sys.argv[1], Path(sys.argv[2]))
