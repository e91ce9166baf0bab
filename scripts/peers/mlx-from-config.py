"""Checks that mlx-lm's models go on from caches that ModelCache.fromConfig made. Exits 1 if one does not.

A tiny model of each type reads a prompt. mlx-from-config.ts copies what it cached into the cache of its
config, and saves that. The model's next logits must then be those that it has with its own cache.

Arguments name the types to try; the default is all. MLX on a CPU has aborted with a damaged heap after
some 90 models in one process. If it does, name the rest in a second run.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import mlx.core as mx
from mlx_lm.models.cache import load_prompt_cache, make_prompt_cache, save_prompt_cache

import tiny_models as tiny

# These cannot run here, or are refused by fromConfig. OLMo fails on any prompt of several tokens.
SKIPPED = "bitnet deepseek_v41 longcat_flash_ngram muse_spark olmo prism_hadamard_qwen35".split()
# mlx-from-config.ts keeps no slack, so a prompt of this length leaves windows and chunks behind.
PROMPT = 13

# Changes to the tiny configs. A PLaMo 2 whose layers all slide would keep its windows, which mlx-lm's
# own cache lacks. A Nemotron-NAS with linear maps cannot be exchanged.
CHANGES = {
    "gpt_oss": dict(dtype="float32"),
    "nemotron-nas": dict(block_configs=[tiny.block(n_heads_in_group=3), tiny.block(no_op=True)] * 2),
    "plamo2": dict(full_attention_idx=[3]),
}


def config_of(name):
    return tiny.mlx_config(name) | CHANGES.get(name, {})


def cases():
    """A name, a config, the length of the prompt, and whether the save has to be refused."""
    refused = ["deepseek_v2", "gemma2", "llama4_text", "minicpm3", "plamo2", "youtu_llm"]
    for name in sys.argv[1:] or tiny.mlx_types():
        if name not in SKIPPED:
            yield name, config_of(name), PROMPT, name in refused
    for name in ("gemma2", "llama4_text", "plamo2"):
        yield f"{name} within its window", config_of(name), 6, False
    yield "shared indexers", tiny.mlx_config("glm_moe_dsa") | dict(index_topk_pattern="FSSF"), PROMPT, True
    # MLX on a CPU has experts only in f32.
    dense = dict(mlp_only_layers=[0, 1, 2, 3], dtype="bfloat16")
    yield "qwen3_next in bf16", tiny.mlx_config("qwen3_next") | dense, PROMPT, False
    dense = dict(model_type="qwen3_5", num_experts=0, dtype="float16")
    yield "qwen3_5 in f16", tiny.mlx_config("qwen3_5")["text_config"] | dense, PROMPT, False


def next_logits(model, cache):
    return mx.concatenate([model(mx.array(tokens), cache=cache) for tokens in ([[1, 2, 3]], [[4]])], axis=1)


def main(folder):
    runs = []
    for number, (name, config, length, is_refused) in enumerate(cases()):
        model = tiny.mlx_model(config, getattr(mx, config.get("dtype", "float32")))
        cache = make_prompt_cache(model)
        model(mx.arange(length)[None], cache=cache)
        save_prompt_cache(f"{folder}/{number}.safetensors", cache, dict(config=json.dumps(config)))
        runs.append((name, model, next_logits(model, cache), is_refused))
    subprocess.run(["npx", "tsx", Path(__file__).with_suffix(".ts"), folder], check=True)

    failures = 0
    for number, (name, model, wanted, is_refused) in enumerate(runs):
        refusal = Path(folder, f"{number}.refused")
        if refusal.exists():
            is_right, result = is_refused, refusal.read_text()
        else:
            try:
                got = next_logits(model, load_prompt_cache(f"{folder}/{number}.ours.safetensors"))
                error = (mx.abs(got - wanted).max() / mx.abs(wanted).max()).item()
                is_right = not is_refused and got.dtype == wanted.dtype and error < 1e-4
                result = f"{got.dtype}, off by {error:.1e}"
            except Exception as error:
                is_right, result = False, repr(error)
        print("ok    " if is_right else "WRONG ", f"{name}: {result}")
        failures += not is_right
    return failures


if __name__ == "__main__":
    mx.disable_compile()
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(main(folder) > 0)
