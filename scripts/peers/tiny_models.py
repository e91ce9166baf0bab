"""Tiny random models of every type that mlx-lm has, and of some that only transformers has."""

import copy
import dataclasses
import importlib
import pkgutil
import sys
import types

import mlx.core as mx
import mlx_lm.models
from mlx.utils import tree_map
from mlx_lm.utils import _get_classes

# mlx-lm's OLMo exits without this package, which only its tokenizer needs.
sys.modules["hf_olmo"] = types.ModuleType("hf_olmo")

FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"
MIXED = [SLIDING, FULL, SLIDING, FULL]

# A model's config gets those of these that its class has. Sizes differ, so that none can be confused.
SIZES = dict(
    num_hidden_layers=4, num_layers=4, n_layer=4, n_layers=4, num_transformer_layers=4,
    hidden_size=48, hidden_dim=48, n_embd=48, d_model=48, model_dim=48,
    num_attention_heads=6, n_head=6, n_heads=6, num_heads=6,
    num_key_value_heads=2, num_kv_heads=2, n_kv_heads=2, num_attention_groups=2,
    head_dim=16, hidden_size_per_head=16, sliding_window=7, attention_window_size=7,
    rope_theta=3000.0, rope_local_base_freq=700.0, rope_local_theta=700.0, rotary_emb_base=3000.0,
    rope_embedding_base=3000.0, rope_freq_constant=3000.0, partial_rotary_factor=0.5, rotary_pct=0.5,
    kv_lora_rank=40, qk_rope_head_dim=8, index_head_dim=18,
    linear_num_key_heads=2, linear_num_value_heads=4, linear_key_head_dim=32,
    linear_value_head_dim=24, linear_conv_kernel_dim=4, conv_L_cache=3, layer_group_size=3,
    mamba_n_heads=8, mamba_num_heads=8, mamba_d_head=12, mamba_head_dim=12, mamba_d_state=10,
    state_size=10, mamba_d_conv=5, conv_kernel=5, mamba_n_groups=2, n_groups=2, mamba_expand=2,
)

# What a model needs to run, and its cache does not depend on.
OTHERS = dict(
    vocab_size=50, vocab_size_per_layer_input=50, embedding_size=50, num_vocab=50, pad_token_id=0,
    intermediate_size=20, intermediate_size_mlp=20, ffn_hidden_size=20, ff_intermediate_size=20,
    n_inner=20, dense_intermediate_size=20, shared_intermediate_size=20, mlp_hidden_size=20,
    rms_norm_eps=1e-5, norm_eps=1e-5, layer_norm_eps=1e-5, layer_norm_epsilon=1e-5,
    max_position_embeddings=2048, model_max_length=2048, n_positions=2048, n_ctx=2048, block_size=2048,
    tie_word_embeddings=False, attention_bias=False, mlp_bias=False, use_bias=False, use_qkv_bias=False,
    conv_bias=False, use_conv_bias=True, mamba_conv_bias=True, mamba_proj_bias=False,
    hidden_act="silu", use_qk_norm=True, qk_norm=True, post_norm=False,
    num_experts=4, num_local_experts=4, n_routed_experts=4, moe_num_experts=4,
    num_experts_per_tok=2, num_experts_per_token=2, moe_topk=2, moe_top_k=2, moe_k=2,
    n_shared_experts=1, num_shared_experts=1, num_shared_expert=1, n_group=1, topk_group=1,
    moe_intermediate_size=12, shared_expert_intermediate_size=12, expert_ffn_hidden_size=12,
    moe_shared_expert_intermediate_size=12, share_expert_dim=12, zero_expert_num=1,
    norm_topk_prob=True, routed_scaling_factor=1.0, topk_method="noaux_tc", scoring_func="sigmoid",
    mlp_only_layers=[], decoder_sparse_step=1, first_k_dense_replace=1, moe_layer_freq=1,
    num_dense_layers=1, interleave_moe_layer_step=2, expert_layer_offset=1, expert_layer_period=2,
    use_expert_bias=True, zero_expert_type="identity", use_mixed_mlp_moe=False,
    q_lora_rank=24, qk_nope_head_dim=12, v_head_dim=14, index_n_heads=2, index_topk=64,
    mla_scale_q_lora=True, mla_scale_kv_lora=True, attention_method="MLA",
    logits_scaling=1.0, attention_multiplier=1.0, embedding_multiplier=1.0, residual_multiplier=1.0,
    dim_model_base=48, scale_depth=1.0, scale_emb=1.0, final_logit_softcapping=30.0, logits_soft_cap=30.0,
    time_step_rank=4, time_step_limit=[0.0, 100.0], group_norm_size=2, linear_allow_neg_eigval=True,
    block_dim=48, block_ff_dim=20, block_multiple_of=4, block_ffn_dim_multiplier=1.0,
    block_auto_adjust_ff_dim=False, hidden_size_per_layer_input=8, activation_sparsity_pattern=None,
    altup_num_inputs=2, altup_coef_clip=120.0, altup_correct_scale=True, altup_active_idx=0, laurel_rank=4,
    a_low_rank_dim=4, v_low_rank_dim=4, gate_low_rank_dim=4, decay_low_rank_dim=4,
    gegelu_limit=20.0, dense_attention_every_n_layers=1, ffn_dim_divisor=4, ffn_multipliers=[1.0] * 4,
    ffn_config=dict(ffn_hidden_size=20, moe_num_experts=4, moe_top_k=2),
    add_swa_attention_sink_bias=True, add_full_attention_sink_bias=False, layernorm_epsilon=1e-5,
    post_norm_eps=1e-5, output_multiplier=1.0, moe_hidden_size=12, rope_scaling=None,
)

# Where a type needs other values of those.
OWN_OTHERS = {
    "deepseek_v2": dict(topk_method="greedy"),
    "kimi_k3": dict(hidden_act="situ"),
    "llama4": dict(num_experts_per_tok=1),
    "muse_spark": dict(num_shared_experts=0),
    "spark2_5": dict(hidden_act="gelu"),
}

YARN = dict(
    type="yarn", rope_type="yarn", factor=4.0, original_max_position_embeddings=64,
    beta_fast=8, beta_slow=1, mscale=1.0, mscale_all_dim=1.0,
)
LLAMA3 = dict(
    rope_type="llama3", factor=8.0, original_max_position_embeddings=256, low_freq_factor=1.0,
    high_freq_factor=16.0,
)
LONG = dict(
    type="longrope", original_max_position_embeddings=64, short_factor=[1.0] * 4, long_factor=[2.0] * 4,
)
BY_TYPE = {
    FULL: dict(rope_type="default", rope_theta=3000.0, partial_rotary_factor=0.5),
    SLIDING: dict(rope_type="default", rope_theta=700.0, partial_rotary_factor=1.0),
}
M_ROPE = dict(rope_type="default", rope_theta=3000.0, mrope_section=[2, 1, 1])
LATENT = dict(num_key_value_heads=6, head_dim=None, partial_rotary_factor=None)
KIMI = dict(
    LATENT, head_dim=16,
    linear_attn_config=dict(
        kda_layers=[1, 2, 4], full_attn_layers=[3], num_heads=3, head_dim=32, short_conv_kernel_size=3
    ),
)
QWEN_DELTA = dict(full_attention_interval=2, partial_rotary_factor=0.25)
GEMMA4 = dict(
    num_hidden_layers=6, layer_types=MIXED + [SLIDING, FULL], num_kv_shared_layers=2, global_head_dim=32,
    attention_k_eq_v=True, num_global_key_value_heads=1, partial_rotary_factor=None,
)
MUSE = dict(
    layer_types=MIXED, layer_rope_theta=[3000.0, 0, 3000.0, 0],
    rope_parameters=dict(rope_type="default", rope_theta=3000.0),
)


def block(**attention):
    return dict(attention=attention, ffn=dict(ffn_mult=1.0))


# What a type has besides its sizes. None takes a key away.
OWN = {
    "afm7": dict(num_kv_reuse_layers=1),
    "afmoe": dict(layer_types=MIXED),
    "apertus": dict(rope_scaling=LLAMA3),
    "baichuan_m1": dict(
        sliding_window_layers=[1, 2], conv_window=2, num_swa_attention_heads=3, num_swa_key_value_heads=3
    ),
    "bailing_hybrid": dict(LATENT, head_dim=16),
    "bailing_moe_v3": dict(LATENT, head_dim=32, short_conv_kernel_size=3),
    "bailing_moe_linear": dict(head_dim=8),
    "bitnet": dict(head_dim=8),
    "bamba": dict(attn_layer_indices=[2]),
    "cohere2": dict(sliding_window_pattern=3, head_dim=8),
    "dbrx": dict(attn_config=dict(kv_n_heads=2, rope_theta=10000.0, clip_qkv=8.0)),
    "deepseek_v2": dict(LATENT, rope_scaling=YARN),
    "deepseek_v3": dict(LATENT, rope_scaling=YARN),
    "deepseek_v32": LATENT,
    "deepseek_v41": dict(compress_ratios=[0, 2, 2, 1]),
    "exaone": dict(head_dim=8),
    "exaone4": dict(sliding_window_pattern="LLG", layer_types=[SLIDING, SLIDING, FULL, SLIDING]),
    "exaone_moe": dict(layer_types=MIXED, is_moe_layer=[False, True, True, True]),
    "falcon": dict(new_decoder_architecture=True, num_key_value_heads=None, head_dim=None),
    "falcon_h1": dict(mamba_d_ssm=96),
    "gear": dict(layer_types=["conv_mixer", SLIDING, FULL, "conv_mixer"]),
    "gemma2": dict(sliding_window=7),
    "gemma3_text": dict(sliding_window_pattern=3, rope_scaling=dict(rope_type="linear", factor=8.0)),
    "gemma3n_text": dict(num_hidden_layers=6, layer_types=MIXED + [FULL, SLIDING], num_kv_shared_layers=2),
    "gemma4_text": GEMMA4,
    "gemma4_unified_text": GEMMA4,
    "glm4_moe_lite": LATENT,
    "glm_moe_dsa": dict(LATENT, rope_parameters=dict(rope_type="default", rope_theta=3000.0)),
    "gpt2": dict(num_key_value_heads=None),
    "gpt_bigcode": dict(num_key_value_heads=None),
    "gpt_neox": dict(num_key_value_heads=None),
    "gpt_oss": dict(rope_scaling=YARN),
    "gptj": dict(rotary_dim=4),
    "codegen": dict(rotary_dim=4, n_head=4, rope_theta=None),
    "cwm": dict(rope_theta=None),
    "granitemoehybrid": dict(
        layer_types=["mamba", "attention", "mamba", "attention"], position_embedding_type="rope"
    ),
    "helium": dict(head_dim=8),
    "hunyuan": dict(
        use_cla=True, cla_share_factor=2, rope_scaling=dict(type="dynamic", alpha=10.0, factor=1.0)
    ),
    "internlm3": dict(head_dim=8),
    "iquestloopcoder": dict(num_hidden_layers=2, loop_window_size=7),
    "jamba": dict(attn_layer_period=3, attn_layer_offset=1),
    "kimi_linear": KIMI,
    "laguna": dict(layer_types=MIXED, rope_parameters=BY_TYPE, partial_rotary_factor=None),
    "lfm2": dict(full_attn_idxs=[1, 3]),
    "lfm2_moe": dict(layer_types=["conv", FULL, "conv", FULL]),
    "lille-130m": dict(n_embd=96),
    "llama": dict(sliding_window=None, rope_scaling=LLAMA3),
    "llama4_text": dict(attention_chunk_size=8, no_rope_layers=[1, 1, 1, 0]),
    "longcat_flash": dict(head_dim=8, num_layers=2, num_key_value_heads=None),
    "longcat_flash_ngram": dict(emb_neighbor_num=4),
    "mamba": dict(intermediate_size=96),
    "mamba2": dict(num_heads=8, head_dim=12),
    "mellum": dict(
        layer_types=MIXED,
        rope_parameters={FULL: dict(YARN, rope_theta=3000.0), SLIDING: dict(rope_type="default", rope_theta=700.0)},
    ),
    "mimo_v2_flash": dict(
        hybrid_layer_pattern=[0, 1, 1, 1], sliding_window=None, sliding_window_size=7, v_head_dim=12,
        num_key_value_heads=1, swa_num_attention_heads=6, swa_num_key_value_heads=2, swa_head_dim=16,
        swa_v_head_dim=12, swa_rope_theta=700.0, moe_layer_freq=[0, 1, 1, 1],
    ),
    "minicpm3": dict(LATENT, rope_scaling=LONG),
    "minimax": dict(attn_type_list=[1] * 4, layer_types=[FULL] * 4, rotary_dim=8),
    "minimax_m2": dict(rotary_dim=8),
    "minimax_m3_vl_text": dict(
        index_head_dim=None, rotary_dim=8, moe_layer_freq=[0, 1, 1, 1],
        sparse_attention_config=dict(
            sparse_attention_freq=[0, 1, 1, 1], sparse_index_dim=18, sparse_num_index_heads=2,
            sparse_block_size=4, sparse_topk_blocks=2,
        ),
    ),
    "ministral3": dict(
        sliding_window=None, rope_parameters=dict(YARN, rope_theta=3000.0, llama_4_scaling_beta=0.1)
    ),
        "mistral4": dict(LATENT, rope_parameters=dict(YARN, rope_theta=3000.0, llama_4_scaling_beta=0.1)),
    "muse_glimmer_text": MUSE,
    "muse_spark_text": MUSE,
    "nanbeige": dict(num_hidden_layers=2, num_loops=3),
    "nanochat": dict(rope_theta=None),
    "nemotron-nas": dict(
        block_configs=[
            block(n_heads_in_group=3), block(no_op=True), block(n_heads_in_group=2),
            block(replace_with_linear=True),
        ]
    ),
    "nemotron_h": dict(hybrid_override_pattern="ME*-", ssm_state_size=10, mamba_d_state=None),
    "olmo3": dict(rope_scaling=YARN, rope_theta=500000.0),
    "olmo": dict(hidden_size=48, num_hidden_layers=4, num_attention_heads=6),
    "olmoe": dict(head_dim=8),
    "openelm": dict(num_query_heads=[4, 4, 6, 6], num_kv_heads=[1, 2, 2, 3]),
    "phixtral": dict(rotary_dim=4, n_layer=4, n_embd=48, n_head=6),
    "plamo": dict(n_shared_head=6),
    "plamo2": dict(rope_theta=None),
    "plamo3": dict(sliding_window=None, window_size=7, sliding_window_pattern=3),
    "qwen": dict(kv_channels=8, num_key_value_heads=None),
    "qwen3_5_moe_text": QWEN_DELTA,
    "qwen3_5_text": QWEN_DELTA,
    "qwen3_next": QWEN_DELTA,
    "recurrent_gemma": dict(
        conv1d_width=4, block_types=["recurrent", "attention"], num_key_value_heads=1, rope_theta=10000.0
    ),
    "smollm3": dict(no_rope_layer_interval=3, sliding_window=None),
    "solar_open": dict(partial_rotary_factor=1.0),
    "spark2_5": dict(layer_types=MIXED, rope_parameters=BY_TYPE),
    "step3p5": dict(
        layer_types=MIXED, rope_theta=[700.0, 3000.0] * 2, partial_rotary_factors=[1.0, 0.5] * 2,
        rope_scaling=LLAMA3, yarn_only_types=[FULL], moe_layers_enum="1,2",
        attention_other_setting=dict(num_attention_heads=4, num_attention_groups=2),
    ),
    "glm4v_moe_text": dict(rope_parameters=dict(M_ROPE, partial_rotary_factor=1.0)),
    "glm4v_text": dict(rope_parameters=M_ROPE),
    "qwen2_5_omni_text": dict(rope_parameters=M_ROPE),
    "qwen2_5_vl_text": dict(rope_parameters=M_ROPE),
    "qwen2_vl_text": dict(rope_parameters=M_ROPE),
    "qwen3_omni_moe_text": dict(rope_parameters=M_ROPE),
    "youtu": LATENT,
    "youtu_llm": LATENT,
}

# For each multimodal type: the type of its decoder, and the module of mlx-lm that has its keys.
DECODERS = {
    "gemma3": ("gemma3_text", "gemma3_text"),
    "gemma3n": ("gemma3n_text", "gemma3n"),
    "gemma4": ("gemma4_text", "gemma4_text"),
    "kimi_k25": ("deepseek_v3", "deepseek_v3"),
    "kimi_k3": ("kimi_linear", "kimi_k3"),
    "kimi_vl": ("deepseek_v3", "kimi_vl"),
    "lfm2-vl": ("lfm2", "lfm2"),
    "llama4": ("llama4_text", "llama4"),
    "minimax_m3_vl": ("minimax_m3_vl_text", "minimax_m3_vl"),
    "mistral3": ("ministral3", "ministral3"),
    "muse_glimmer": ("muse_glimmer_text", "muse_glimmer"),
    "muse_spark": ("muse_spark_text", "muse_spark"),
    "pixtral": ("llama", "llama"),
    "qwen2_vl": ("qwen2_vl_text", "qwen2"),
    "qwen3_5": ("qwen3_5_text", "qwen3_5"),
    "qwen3_5_moe": ("qwen3_5_moe_text", "qwen3_5"),
    "qwen3_vl": ("qwen3_vl_text", "qwen3"),
    "qwen3_vl_moe": ("qwen3_vl_moe_text", "qwen3_moe"),
}


def module_of(name):
    return importlib.import_module(f"mlx_lm.models.{name}")


def mlx_types():
    names = [module.name for module in pkgutil.iter_modules(mlx_lm.models.__path__)]
    return [name for name in names if hasattr(module_of(name), "Model")]


def keys_of(*classes):
    return {field.name for each in classes for field in dataclasses.fields(each)}


def tiny_config(model_type, keys):
    fields = {key: value for key, value in SIZES.items() if key in keys} | OWN.get(model_type, {})
    return dict(model_type=model_type, **{key: value for key, value in fields.items() if value is not None})


def mlx_config(model_type):
    """A config for a type of mlx-lm, without the keys of OTHERS."""
    inner, module = DECODERS.get(model_type, (model_type, model_type))
    classes = [
        each for name, each in vars(module_of(module)).items()
        if dataclasses.is_dataclass(each) and (name == "ModelArgs" or name.startswith("Text"))
        and (name == "ModelArgs" or each.__module__.endswith(module))
    ]
    config = tiny_config(inner, keys_of(*classes))
    return config if inner == model_type else dict(model_type=model_type, text_config=config)


def others_of(config):
    return copy.deepcopy(OTHERS | OWN_OTHERS.get(config["model_type"], {}))


def mlx_model(config, dtype=mx.float32):
    """Its weights are random, and are computed only once something needs them."""
    config = copy.deepcopy(config)
    decoder = config.get("text_config", config)
    for fields in (config, decoder):
        fields.update(others_of(config) | fields)
    model_class, args_class = _get_classes(config)
    mx.random.seed(1)
    model = model_class(args_class.from_dict(config))
    # A norm whose weights were all one would hide whether it comes before RoPE or after.
    shake = lambda w: w + 0.1 * mx.random.normal(w.shape) if w.dtype == mx.float32 else w
    model.update(tree_map(shake, model.parameters()))
    model.set_dtype(dtype)
    model.eval()
    return model
