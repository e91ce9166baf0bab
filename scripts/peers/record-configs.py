"""Records what two peers make of model configs, for test/config. It needs PyTorch too.

transformers.json: the layers that its config classes describe, with their defaults filled in.
caches.json: what tiny random models of mlx-lm and of transformers leave in their caches.

    record-configs.py                 writes those two
    record-configs.py FOLDER OUTPUT   records the caches of each config in a folder, at full size
"""

import copy
import importlib
import json
import sys
from pathlib import Path

import mlx.core as mx
import numpy as np
import torch
import transformers
from mlx_lm.models import cache as mlx_cache
from mlx_lm.utils import MODEL_REMAPPING
from transformers import CONFIG_MAPPING, AutoConfig
from transformers.cache_utils import get_layer_types_and_kwargs

import tiny_models as tiny
from tiny_models import FULL, LINEAR, SLIDING

FIXTURES = Path(__file__).resolve().parents[2] / "test/fixtures/configs"

# A token's key is recorded at position 0 and at this one.
POSITION = 1000

# Their models were given no tiny config, as fromConfig refuses them or they need real weights.
NOT_RUN = ["deepseek_v41", "longcat_flash_ngram", "prism_hadamard_qwen35"]

# The first two need a GPU in mlx-lm. Of the others transformers has only the config.
CANNOT_RUN = dict(bitnet="mlx", muse_spark="mlx", exaone="transformers", internlm3="transformers")

ONLY_IN_TRANSFORMERS = """
arcee bamba bloom codegen cwm falcon falcon_mamba flex_olmo gemma4_unified_text glm4v_moe_text
glm4v_text granitemoeshared hunyuan_v1_moe minimax_m2 ministral mistral mpt opt persimmon
qwen2_5_omni_text qwen2_5_vl_text qwen3_omni_moe_text vaultgemma youtu
""".split()

# For a published type whose decoder neither peer has under that name, the type of its decoder.
BUILT_ON = dict(
    glm4v="glm4v_text", llava="llama", minicpmv="llama", minimax_m3="minimax_m3_vl_text",
    minimax_m3_vl="minimax_m3_vl_text", molmo="qwen2", phi4mm="phi3",
    qwen3_asr_text="qwen3", step3p7="step3p5", kimi_k2="deepseek_v3",
)

QWEN_WINDOW = dict(use_sliding_window=True, sliding_window=100, max_window_layers=5)
VARIATIONS = [
    ("deepseek_v3", dict(kv_lora_rank=96, qk_rope_head_dim=24, dtype="float16")),
    ("deepseek_v32", dict(index_head_dim=48, torch_dtype="bfloat16")),
    ("gemma2", dict(num_hidden_layers=5, sliding_window=10)),
    ("gemma3", dict(text_config=dict(num_hidden_layers=34, sliding_window=1024), dtype="bfloat16")),
    ("gemma3_text", dict(sliding_window_pattern=3, head_dim=128)),
    ("gemma3_text", dict(num_hidden_layers=3, layer_types=[FULL, SLIDING, FULL])),
    ("gemma4_text", dict(attention_k_eq_v=True, num_global_key_value_heads=2, num_kv_shared_layers=9)),
    ("gemma4_text", dict(num_hidden_layers=12, per_layer_config={"05": dict(head_dim=64), "11": dict(head_dim=32)})),
    ("glm_moe_dsa", dict(num_hidden_layers=5, index_topk_pattern="FSSFS")),
    ("glm_moe_dsa", dict(num_hidden_layers=9, index_topk_freq=3)),
    ("glm_moe_dsa", dict(num_hidden_layers=9, index_topk_freq=4, index_skip_topk_offset=3)),
    ("gpt2", dict(n_layer=6, n_head=16, n_embd=1280)),
    ("lfm2", dict(num_hidden_layers=5, full_attn_idxs=[2, 4], dtype="bfloat16")),
    ("llama", dict(head_dim=48, num_key_value_heads=None, torch_dtype="float16")),
    ("llama", dict(dtype="float32", torch_dtype="float16")),
    ("llama", dict(num_hidden_layers=3, per_layer_config={"1": dict(num_key_value_heads=4)})),
    ("llama4_text", dict(num_hidden_layers=3, no_rope_layers=[0, 1, 1])),
    ("llama4_text", dict(attention_chunk_size=None)),
    ("llava", dict(text_config=dict(model_type="mistral"), torch_dtype="float16")),
    ("mistral", dict(sliding_window=None, head_dim=None)),
    ("mistral", dict(num_hidden_layers=2, layer_types=[FULL, SLIDING])),
    ("mixtral", dict(sliding_window=64)),
    ("nemotron_h", dict(layers_block_type=["mamba", "mlp", "attention", "moe", "mamba"])),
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
    ("smollm3", dict(use_sliding_window=True, sliding_window=100)),
]

# Run as tiny models. The first few have the RoPE of published ones.
ONE_LAYER = dict(num_hidden_layers=1, head_dim=128)
TINY_VARIATIONS = [
    ("llama", dict(ONE_LAYER, rope_theta=5e5, rope_scaling=dict(tiny.LLAMA3, original_max_position_embeddings=8192, high_freq_factor=4.0))),
    ("llama", dict(ONE_LAYER, rope_theta=5e5, rope_scaling=dict(tiny.LLAMA3, original_max_position_embeddings=8192, high_freq_factor=1.0))),
    ("qwen3", dict(ONE_LAYER, rope_theta=1e6, rope_scaling=dict(rope_type="yarn", factor=4.0, original_max_position_embeddings=32768))),
    ("gpt_oss", dict(num_hidden_layers=2, head_dim=64, rope_theta=None, rope_scaling=None)),
    ("gemma3_text", dict(rope_scaling=None, rope_parameters={FULL: dict(rope_type="linear", factor=2.0, rope_theta=9e3), SLIDING: dict(rope_type="default", rope_theta=90.0)})),
    ("exaone4", dict(sliding_window=None, sliding_window_pattern=None, layer_types=[FULL] * 4)),
    ("falcon", dict(new_decoder_architecture=False)),
    ("falcon", dict(new_decoder_architecture=False, multi_query=False, num_kv_heads=6, alibi=True)),
    ("granitemoehybrid", dict(position_embedding_type="nope")),
    ("olmo_hybrid", dict(rope_theta=None, rope_parameters=dict(rope_type="default", rope_theta=None))),
    ("starcoder2", dict(sliding_window=7)),
]


def pack(layers):
    """The distinct layers, and a digit for each layer that says which of them it is."""
    distinct = [json.loads(text) for text in dict.fromkeys(map(json.dumps, layers))]
    order = "".join(str(distinct.index(json.loads(json.dumps(layer)))) for layer in layers)
    return dict(distinct=distinct, order=order)


def described_layers(config):
    """Each layer, from the attributes that the model's code and its DynamicCache read."""
    for kind, options, own in zip(*get_layer_types_and_kwargs(config), config.per_layer_config):
        if kind == "dummy":
            yield None
        elif kind in (LINEAR, "conv"):
            yield dict(kind="recurrent")
        elif hasattr(own, "kv_lora_rank"):
            yield dict(kind="mla", kvLoraRank=own.kv_lora_rank, ropeHeadDim=own.qk_rope_head_dim)
        else:
            heads = own.num_attention_heads
            reach = "chunkSize" if kind == "chunked_attention" else "window"
            yield dict(
                kind="kv",
                kvHeads=getattr(own, "num_key_value_heads", None) or heads,
                headDim=getattr(own, "head_dim", None) or own.hidden_size // heads,
                **({reach: options["sliding_window"]} if "sliding_window" in options else {}),
            )


def record_class(name, fields):
    config = AutoConfig.for_model(**copy.deepcopy(fields))
    text = config.get_text_config()
    dtype = text.dtype or config.dtype
    layers = list(described_layers(text))
    indexed = [layer for layer, kind in zip(layers, getattr(text, "layer_types", None) or []) if kind == "indexed_attention"]
    for layer, indexer in zip(indexed, getattr(text, "indexer_types", [None] * len(layers))):
        if indexer != "shared":
            layer["dsa"] = dict(headDim=text.index_head_dim)
    return dict(name=name, config=fields, dtype=dtype and str(dtype).split(".")[-1], **pack(layers))


def token_shape(array):
    _, heads, _, size = array.shape
    return [heads, size]


def mlx_layer(cache):
    if isinstance(cache, mlx_cache.CacheList):
        return [mlx_layer(each) for each in cache.caches]
    if isinstance(cache, mlx_cache.ArraysCache):
        return dict(states=[[str(state.dtype).split(".")[-1], *state.shape[1:]] for state in cache.cache])
    if cache.keys is None:
        return None
    reach = dict(window=getattr(cache, "max_size", None), chunkSize=getattr(cache, "chunk_size", None))
    reach = {key: value for key, value in reach.items() if value}
    return dict(keys=token_shape(cache.keys), values=token_shape(cache.values), **reach)


def mlx_keys(model, config, position):
    """For each cache, the first head of the key that one token leaves there when it stands at `position`."""
    caches, watched = mlx_cache.make_prompt_cache(model), []
    for cache in caches:
        parts = cache.caches if isinstance(cache, mlx_cache.CacheList) else [cache]
        parts = [part for part in parts if not isinstance(part, mlx_cache.ArraysCache)]
        watched.append(parts[0] if parts else None)
        for part in parts:
            def keep(keys, values, part=part):
                part.keys, part.values = keys, values
                return keys, values

            part.offset = part.start_position = position
            part.update_and_fetch, part.make_mask = keep, lambda *_, **__: None
    model(mx.array([[3]]), cache=caches)
    size = config.get("text_config", config).get("qk_rope_head_dim")

    def key_in(cache):
        # Latent attention keeps its RoPE key as the values, or at the end of whole keys.
        array = cache.values if size == cache.values.shape[-1] else cache.keys
        return np.array(array[0, 0, 0, -(size or 0) :])

    return [key_in(cache) if cache and cache.keys is not None else None for cache in watched]


def turns(before, after):
    """Each pair of keys, scaled to whole numbers of three digits."""
    scaled = lambda *keys: [np.rint(key * 999 / np.abs(keys).max()).astype(int).tolist() for key in keys]
    return [None if first is None else scaled(first, second) for first, second in zip(before, after)]


def record_mlx(config, with_keys=True):
    # Nothing is evaluated here, so the model may be of any size.
    model = tiny.mlx_model(config, mx.bfloat16)
    caches = mlx_cache.make_prompt_cache(model)
    model(mx.array([[3]]), cache=caches)
    record = pack([mlx_layer(cache) for cache in caches])
    if with_keys:
        model = tiny.mlx_model(config)
        record["turns"] = turns(*(mlx_keys(model, config, at) for at in (0, POSITION)))
    return record


def transformers_layer(layer):
    keys = getattr(layer, "keys", None)
    if keys is None or keys.ndim < 4:
        return "state" if "Linear" in type(layer).__name__ else None
    window = dict(window=layer.sliding_window) if layer.is_sliding else {}
    return dict(keys=token_shape(keys), values=token_shape(layer.values), **window)


def decoder_class(config_class):
    """The class of the bare decoder. AutoModel lacks those of some multimodal models."""
    module = importlib.import_module(config_class.__module__.replace("configuration_", "modeling_"))
    models = [each for name, each in vars(module).items() if name.endswith("Model") and "PreTrained" not in name]
    fitting = [each for each in models if getattr(each, "config_class", None) is config_class]
    return (fitting or [each for each in models if "Text" in each.__name__])[0]


def record_transformers(config, with_keys=True):
    config_class = CONFIG_MAPPING[config["model_type"]]
    others = {key: value for key, value in tiny.others_of(config).items() if key in tiny.keys_of(config_class)}
    fields = copy.deepcopy(others | config if with_keys else config)
    del fields["model_type"]
    torch.manual_seed(1)
    # Tensors on the meta device have shapes and no values.
    with torch.device("cpu" if with_keys else "meta"), torch.no_grad():
        experts = {} if with_keys else dict(experts_implementation="batched_mm")
        model = decoder_class(config_class)._from_config(config_class(**fields), attn_implementation="eager", **experts).eval()
        for weight in model.parameters() if with_keys else []:
            weight += 0.2 * torch.randn_like(weight)

        def layers_after_a_token(**more):
            # RecurrentGemma does not return the cache that it makes.
            given = transformers.DynamicCache(config=model.config) if "block_types" in config else None
            return model(torch.tensor([[3]]), use_cache=True, cache=given, **more).get("cache", given).layers

        record = pack([transformers_layer(layer) for layer in layers_after_a_token()])
        # It reorders the RoPE keys of latent attention before it stores them.
        if with_keys and "kv_lora_rank" not in config:
            key_in = lambda layer: layer.keys[0, 0, 0].numpy() if isinstance(transformers_layer(layer), dict) else None
            keys = [[key_in(layer) for layer in layers_after_a_token(position_ids=torch.tensor([[at]]))] for at in (0, POSITION)]
            record["turns"] = turns(*keys)
    return record


def decoder_of(config):
    nest = next((key for key in ("text_config", "thinker_config", "llm_config") if key in config), None)
    return decoder_of(config[nest]) if nest else config


def record_case(name, config, peers, with_keys=True):
    """A peer that cannot run the config is left out, and named on standard error."""
    case = dict(name=name, config=config)
    for peer, given in peers.items():
        try:
            case[peer] = dict(mlx=record_mlx, transformers=record_transformers)[peer](given, with_keys)
        except Exception as error:
            print(f"{name}: {peer} fails with {type(error).__name__}: {str(error)[:150]!r}", file=sys.stderr)
    return case


def transformers_config(model_type):
    return tiny.tiny_config(model_type, tiny.keys_of(CONFIG_MAPPING[model_type]) | {"rope_theta"})


def tiny_cases():
    for name in tiny.mlx_types():
        config = tiny.mlx_config(name)
        peers = {} if name in NOT_RUN else dict(mlx=config)
        if decoder_of(config)["model_type"] in CONFIG_MAPPING and peers:
            peers["transformers"] = decoder_of(config)
        peers.pop(CANNOT_RUN.get(name), None)
        yield dict(record_case(name, config, peers), isMlxType=True)
    for name, changes in [(name, {}) for name in ONLY_IN_TRANSFORMERS] + TINY_VARIATIONS:
        config = {key: value for key, value in (transformers_config(name) | changes).items() if value is not None}
        yield record_case(f"{name} with {json.dumps(changes)}" if changes else name, config, dict(transformers=config))


def folder_cases(folder):
    for path in sorted(folder.glob("*.json")):
        config = json.loads(path.read_text())
        decoder = dict(model_type=config["model_type"]) | decoder_of(config)
        decoder = decoder | dict(model_type=BUILT_ON.get(decoder["model_type"], decoder["model_type"]))
        peers = dict(transformers=decoder) if decoder["model_type"] in CONFIG_MAPPING else {}
        outer = config if decoder_of(config) is not config else decoder
        if MODEL_REMAPPING.get(outer["model_type"], outer["model_type"]) in tiny.mlx_types():
            peers["mlx"] = outer
        # Python's Infinity is no JSON, so the recording has it as a string.
        plain = json.loads(path.read_text(), parse_constant=str)
        yield record_case(path.name, plain, peers, with_keys=False)


def class_cases():
    configs = json.loads((FIXTURES / "published.json").read_text())
    # Those two are nothing without the config of a decoder.
    types = [name for name in tiny.mlx_types() if name not in NOT_RUN + ["mistral3", "pixtral"]]
    types += [inner for inner, _ in tiny.DECODERS.values()] + ONLY_IN_TRANSFORMERS + ["iquestcoder", "phi4_multimodal"]
    configs |= {f"{name} by default": dict(model_type=name) for name in types if name in CONFIG_MAPPING}
    for name, fields in VARIATIONS:
        configs[f"{name} with {json.dumps(fields)}"] = dict(model_type=name, **fields)
    return [record_class(*item) for item in configs.items()]


def write(path, cases):
    lines = ",\n".join(json.dumps(case, separators=(",", ":")) for case in cases)
    path.write_text(f"[\n{lines}\n]\n")


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    mx.disable_compile()
    if len(sys.argv) > 1:
        write(Path(sys.argv[2]), folder_cases(Path(sys.argv[1])))
    else:
        write(FIXTURES / "caches.json", tiny_cases())
        write(FIXTURES / "transformers.json", class_cases())
