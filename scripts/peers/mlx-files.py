"""The mlx-lm side of mlx-files.ts: tiny models with random weights, one for each kind of cache.

Usage: python mlx-files.py prefill DIRECTORY    writes NAME.safetensors
       python mlx-files.py continue DIRECTORY   goes on from NAME.ours.safetensors
"""

import importlib
import sys
from pathlib import Path

import mlx.core as mx
from mlx_lm.models import cache as C

COMMON = dict(
    hidden_size=128, intermediate_size=64, num_hidden_layers=2, num_attention_heads=2,
    num_key_value_heads=2, head_dim=64, vocab_size=64, rms_norm_eps=1e-5,
)  # fmt: skip
MODELS = {
    "llama": {},
    "gemma3_text": dict(sliding_window=16, sliding_window_pattern=2),
    "mamba": dict(
        state_size=4, conv_kernel=3, use_bias=False, use_conv_bias=True, time_step_rank=4
    ),
    "deepseek_v3": dict(
        kv_lora_rank=16, q_lora_rank=16, qk_rope_head_dim=8, qk_nope_head_dim=8, v_head_dim=8
    ),
}
PADDING = [0, 7, 25]


def quantized(bits):
    return lambda model: [C.QuantizedKVCache(32, bits) for _ in model.layers]


def with_sinks(size):
    return lambda model: [C.RotatingKVCache(size, keep=4) for _ in model.layers]


def batched(model):
    return [C.BatchRotatingKVCache(16, PADDING), C.BatchKVCache(PADDING)]


# The model, its cache, the type of its weights, and the batch size.
CASES = {
    "full": ("llama", C.make_prompt_cache, mx.float16, 1),
    "wrapped": ("llama", with_sinks(16), mx.float32, 1),
    "growing": ("llama", with_sinks(48), mx.float32, 1),
    "q8": ("llama", quantized(8), mx.float32, 1),
    "q4": ("llama", quantized(4), mx.bfloat16, 1),
    "sliding": ("gemma3_text", C.make_prompt_cache, mx.float32, 1),
    "batch": ("gemma3_text", batched, mx.float32, 3),
    "mamba": ("mamba", C.make_prompt_cache, mx.float32, 1),
    "mla": ("deepseek_v3", C.make_prompt_cache, mx.float32, 1),
}


def run(model, cache, batch_size, chunks):
    mx.random.seed(len(chunks))
    steps = [model(mx.random.randint(0, 64, (batch_size, n)), cache=cache) for n in chunks]
    return mx.concatenate(steps, axis=1).astype(mx.float32)


def prefilled(kind, make_cache, dtype, batch_size):
    module = importlib.import_module(f"mlx_lm.models.{kind}")
    mx.random.seed(0)
    model = module.Model(module.ModelArgs.from_dict({**COMMON, **MODELS[kind], "model_type": kind}))
    model.set_dtype(dtype)
    cache = make_cache(model)
    run(model, cache, batch_size, [30] + [1] * 7)
    return model, cache


mx.disable_compile()
command, directory = sys.argv[1], Path(sys.argv[2])
failed = False
for name, case in CASES.items():
    model, cache = prefilled(*case)
    if command == "prefill":
        C.save_prompt_cache(str(directory / f"{name}.safetensors"), cache, {"case": name})
        continue
    ours, metadata = C.load_prompt_cache(str(directory / f"{name}.ours.safetensors"), True)
    for layer in ours:
        # mlx-lm leaves this unset when it loads the class, from its own files too.
        if isinstance(layer, C.BatchRotatingKVCache):
            layer._lengths = None
    chunks = [1] * 20 + [5, 1]
    wanted, got = (run(model, one, case[3], chunks) for one in (cache, ours))
    # A ring comes back in another order, which changes the rounding of its sums.
    error = (mx.abs(got - wanted).max() / mx.abs(wanted).max()).item()
    classes = [type(layer).__name__ for layer in ours]
    ok = error < 1e-5 and metadata == {"case": name}
    ok = ok and classes == [type(layer).__name__ for layer in cache]
    print(f"{'ok' if ok else 'FAILED':6} {name:8} logits differ by {error:.1e}  {' '.join(classes)}")
    failed = failed or not ok
sys.exit(failed)
