"""Records what two peers make of model configs, for test/config.

transformers.json: the layers that its config classes describe, with their defaults filled in.
mlx-lm.json: the shapes of what tiny random models leave in their caches.
"""

import copy
import json
from itertools import groupby
from pathlib import Path

import mlx.core as mx
from mlx_lm.models import cache as mlx_cache
from mlx_lm.utils import _get_classes
from transformers import AutoConfig

FIXTURES = Path(__file__).resolve().parents[2] / "test/fixtures/configs"
FULL, SLIDING = "full_attention", "sliding_attention"

# Each is recorded with nothing but its model_type.
MODEL_TYPES = """
deepseek_v2 deepseek_v3 deepseek_v32 gemma gemma2 gemma3 gemma3_text glm glm4 glm4_moe
glm4_moe_lite glm_moe_dsa gpt2 gpt_oss granite kimi_k25 lfm2 llama ministral ministral3 mistral
mixtral olmo2 olmo3 phi3 qwen2 qwen2_5_vl qwen2_5_vl_text qwen2_moe qwen2_vl qwen2_vl_text qwen3
qwen3_5 qwen3_5_moe qwen3_5_moe_text qwen3_5_text qwen3_moe qwen3_next qwen3_vl qwen3_vl_moe
qwen3_vl_moe_text qwen3_vl_text
""".split()

QWEN_WINDOW = dict(use_sliding_window=True, sliding_window=100, max_window_layers=5)
VARIATIONS = [
    ("deepseek_v3", dict(kv_lora_rank=96, qk_rope_head_dim=24, dtype="float16")),
    ("deepseek_v32", dict(index_head_dim=48, torch_dtype="bfloat16")),
    ("gemma2", dict(num_hidden_layers=5, sliding_window=10)),
    ("gemma3", dict(text_config=dict(num_hidden_layers=34, sliding_window=1024), dtype="bfloat16")),
    ("gemma3_text", dict(sliding_window_pattern=3, head_dim=128)),
    ("gemma3_text", dict(num_hidden_layers=3, layer_types=[FULL, SLIDING, FULL])),
    ("glm_moe_dsa", dict(num_hidden_layers=5, index_topk_pattern="FSSFS")),
    ("glm_moe_dsa", dict(num_hidden_layers=9, index_topk_freq=3)),
    ("glm_moe_dsa", dict(num_hidden_layers=9, index_topk_freq=4, index_skip_topk_offset=3)),
    ("gpt2", dict(n_layer=6, n_head=16, n_embd=1280)),
    ("lfm2", dict(num_hidden_layers=5, full_attn_idxs=[2, 4], dtype="bfloat16")),
    ("llama", dict(head_dim=48, num_key_value_heads=None, torch_dtype="float16")),
    ("llama", dict(dtype="float32", torch_dtype="float16")),
    ("llava", dict(text_config=dict(model_type="mistral"), torch_dtype="float16")),
    ("mistral", dict(sliding_window=None, head_dim=None)),
    ("mistral", dict(num_hidden_layers=2, layer_types=[FULL, SLIDING])),
    ("mixtral", dict(sliding_window=64)),
    ("phi3", dict(sliding_window=2047)),
    ("qwen2", QWEN_WINDOW),
    ("qwen2", {**QWEN_WINDOW, "max_window_layers": 0}),
    ("qwen2", {**QWEN_WINDOW, "use_sliding_window": False}),
    ("qwen2", {**QWEN_WINDOW, "sliding_window": None}),
    ("qwen2_5_vl", dict(num_hidden_layers=7, hidden_size=1024, **QWEN_WINDOW)),
    ("qwen2_moe", QWEN_WINDOW),
    ("qwen3", dict(hidden_size=1024, **QWEN_WINDOW)),
    ("qwen3_moe", QWEN_WINDOW),
    ("qwen3_next", dict(num_hidden_layers=7, full_attention_interval=3, linear_key_head_dim=96)),
]

# Sizes that all differ, so that no two can be confused.
TINY = dict(
    vocab_size=50, hidden_size=48, intermediate_size=20, num_hidden_layers=4,
    num_attention_heads=6, num_key_value_heads=2, head_dim=16, rms_norm_eps=1e-5,
    rope_theta=1e4, max_position_embeddings=512, tie_word_embeddings=True, attention_bias=False,
)
EXPERTS = dict(
    moe_intermediate_size=12, num_experts_per_tok=2, norm_topk_prob=True, mlp_only_layers=[],
    decoder_sparse_step=1, num_experts=4, shared_expert_intermediate_size=12,
)
LATENT = dict(
    kv_lora_rank=40, qk_rope_head_dim=8, qk_nope_head_dim=12, v_head_dim=14, q_lora_rank=24,
    num_key_value_heads=6, moe_intermediate_size=12, n_routed_experts=4, n_shared_experts=1,
    num_experts_per_tok=2, n_group=1, topk_group=1,
)
DELTA = dict(
    linear_num_key_heads=2, linear_num_value_heads=4, linear_key_head_dim=32,
    linear_value_head_dim=24, linear_conv_kernel_dim=4, partial_rotary_factor=0.25,
)
TINY_MODELS = {
    "llama": {},
    "mistral": dict(sliding_window=7, layer_types=[SLIDING, FULL, FULL, SLIDING]),
    "qwen2": dict(head_dim=None),
    "qwen3": {},
    "qwen3_moe": EXPERTS,
    "gemma3_text": dict(sliding_window=7, sliding_window_pattern=3),
    "gpt_oss": dict(sliding_window=7, num_local_experts=4, num_experts_per_tok=2),
    "deepseek_v3": LATENT,
    "deepseek_v32": dict(LATENT, index_head_dim=18, index_n_heads=2, index_topk=64),
    "glm4_moe_lite": LATENT,
    "qwen3_next": dict(EXPERTS, **DELTA),
    "qwen3_5": dict(DELTA, full_attention_interval=2),
    "lfm2": dict(
        head_dim=None, conv_L_cache=3, conv_bias=False, full_attn_idxs=[1, 3], norm_eps=1e-5,
        block_dim=48, block_ff_dim=20, block_multiple_of=4, block_ffn_dim_multiplier=1.0,
        block_auto_adjust_ff_dim=False,
    ),
}


def transformers_layer(config, index):
    """One layer, from the attributes that the model's code and its DynamicCache read."""
    types = getattr(config, "layer_types", None)
    window = getattr(config, "sliding_window", None)
    kind = types[index] if types else SLIDING if window else FULL
    if kind in ("linear_attention", "conv"):
        return dict(kind="recurrent")
    if hasattr(config, "kv_lora_rank"):
        layer = dict(kvLoraRank=config.kv_lora_rank, ropeHeadDim=config.qk_rope_head_dim)
        shared = hasattr(config, "indexer_types") and config.indexer_types[index] == "shared"
        if kind == "indexed_attention" and not shared:
            layer["dsa"] = dict(headDim=config.index_head_dim)
        return dict(kind="mla", **layer)
    heads = config.num_attention_heads
    return dict(
        kind="kv",
        kvHeads=getattr(config, "num_key_value_heads", heads),
        headDim=getattr(config, "head_dim", None) or config.hidden_size // heads,
        **(dict(window=window) if kind == SLIDING else {}),
    )


def record_transformers(name, fields):
    config = AutoConfig.for_model(**copy.deepcopy(fields))
    text = config.get_text_config()
    dtype = text.dtype or config.dtype
    layers = [transformers_layer(text, i) for i in range(text.num_hidden_layers)]
    return dict(name=name, config=fields, dtype=dtype and str(dtype).split(".")[-1], **pack(layers))


def mlx_layer(cache):
    if isinstance(cache, mlx_cache.CacheList):
        return dict(mlx_layer(cache[0]), index=token_shape(cache[1].keys))
    if isinstance(cache, mlx_cache.ArraysCache):
        return dict(states=[state.shape[1:] for state in cache.cache])
    window = dict(window=cache.max_size) if isinstance(cache, mlx_cache.RotatingKVCache) else {}
    return dict(keys=token_shape(cache.keys), values=token_shape(cache.values), **window)


def token_shape(array):
    _, heads, _, size = array.shape
    return [heads, size]


def record_mlx(model_type, fields):
    config = {k: v for k, v in dict(TINY, model_type=model_type, **fields).items() if v is not None}
    model_class, args_class = _get_classes(config)
    model = model_class(args_class.from_dict(copy.deepcopy(config)))
    caches = mlx_cache.make_prompt_cache(model)
    mx.eval(model(mx.array([[1, 2, 3, 4, 5]]), cache=caches))
    return dict(name=model_type, config=config, **pack([mlx_layer(cache) for cache in caches]))


def pack(layers):
    """The distinct layers, and a digit for each layer that says which of them it is."""
    distinct = [layer for layer, _ in groupby(sorted(layers, key=json.dumps))]
    return dict(distinct=distinct, order="".join(str(distinct.index(layer)) for layer in layers))


def write(name, cases):
    lines = ",\n".join(json.dumps(case) for case in cases)
    (FIXTURES / name).write_text(f"[\n{lines}\n]\n")


def main():
    configs = json.loads((FIXTURES / "published.json").read_text())
    configs.update({f"{name} by default": dict(model_type=name) for name in MODEL_TYPES})
    for name, fields in VARIATIONS:
        configs[f"{name} with {json.dumps(fields)}"] = dict(model_type=name, **fields)
    write("transformers.json", [record_transformers(*item) for item in configs.items()])
    write("mlx-lm.json", [record_mlx(*item) for item in TINY_MODELS.items()])


if __name__ == "__main__":
    main()
