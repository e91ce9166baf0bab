"""Records mlx-lm's results in f32, against which the example decoder is tested.

smollm2.json: a real model's greedy replies, each prompt alone. It is downloaded.
tiny-*/: models with random weights, and their logits for one sequence.
"""

import json
from pathlib import Path

import mlx.core as mx
from mlx.utils import tree_flatten
from mlx_lm import load
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.utils import _get_classes

FIXTURES = Path(__file__).resolve().parents[2] / "test/fixtures/models"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MAX_TOKENS = 32
# The replies end at different steps, and the longest is not the first or the last.
QUESTIONS = [
    "What is the capital of France?",
    "Why is the sky blue?",
    "Translate into French, with no comment: the café is closed on Sundays.",
]

TINY = dict(
    vocab_size=37, hidden_size=24, intermediate_size=18, num_hidden_layers=2,
    num_attention_heads=3, num_key_value_heads=1, rms_norm_eps=1e-5, rope_theta=100.0,
    max_position_embeddings=64, tie_word_embeddings=True,
)
LLAMA3_ROPE = dict(
    rope_type="llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0,
    original_max_position_embeddings=32,
)
# Between them, each thing that the decoder does and SmolLM2 does not: config, dtype and shards.
TINY_MODELS = {
    "llama": (dict(rope_scaling=LLAMA3_ROPE, tie_word_embeddings=False), mx.float16, 2),
    "mistral": (
        dict(sliding_window=4, layer_types=["sliding_attention", "full_attention"]), mx.bfloat16, 1,
    ),
    "qwen2": ({}, mx.float32, 1),
    "qwen3": (dict(head_dim=12, num_attention_heads=4, num_key_value_heads=2), mx.bfloat16, 1),
}
TINY_TOKENS = [3, 36, 0, 17, 17, 8, 25, 1, 30, 12]


def greedy(model, tokenizer, question):
    messages = [dict(role="user", content=question)]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)
    cache = make_prompt_cache(model)
    tokens = []
    while len(tokens) < MAX_TOKENS and tokenizer.eos_token_id not in tokens:
        logits = model(mx.array([tokens[-1:] or prompt]), cache=cache)
        tokens.append(mx.argmax(logits[0, -1]).item())
    text = tokenizer.decode(tokens, skip_special_tokens=True)
    return dict(question=question, prompt=prompt, tokens=tokens, text=text)


def record_real():
    model, tokenizer = load(MODEL)
    model.set_dtype(mx.float32)
    replies = [json.dumps(greedy(model, tokenizer, question)) for question in QUESTIONS]
    (FIXTURES / "smollm2.json").write_text("[\n" + ",\n".join(replies) + "\n]\n")


def save_weights(folder, weights, shards):
    if shards == 1:
        return mx.save_safetensors(str(folder / "model.safetensors"), weights)
    files = {name: f"model-{i % shards + 1}.safetensors" for i, name in enumerate(weights)}
    for file in set(files.values()):
        shard = {name: weights[name] for name in weights if files[name] == file}
        mx.save_safetensors(str(folder / file), shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps(dict(weight_map=files)) + "\n")


def record_tiny(model_type, fields, dtype, shards):
    config = dict(TINY, model_type=model_type, **fields)
    model_class, args_class = _get_classes(config)
    model = model_class(args_class.from_dict(config))
    mx.random.seed(0)
    weights = {
        name: (0.3 * mx.random.normal(value.shape) + ("norm" in name)).astype(dtype)
        for name, value in tree_flatten(model.parameters())
    }
    model.load_weights([(name, value.astype(mx.float32)) for name, value in weights.items()])
    logits = [[round(x, 5) for x in row] for row in model(mx.array([TINY_TOKENS]))[0].tolist()]

    folder = FIXTURES / f"tiny-{model_type}"
    folder.mkdir(exist_ok=True)
    save_weights(folder, weights, shards)
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    (folder / "logits.json").write_text(json.dumps(dict(tokens=TINY_TOKENS, logits=logits)) + "\n")


def main():
    for model_type, recipe in TINY_MODELS.items():
        record_tiny(model_type, *recipe)
    record_real()


if __name__ == "__main__":
    main()
