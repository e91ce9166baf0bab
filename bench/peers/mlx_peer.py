"""mlx-lm's caches and attention, on the device that MLX_DEVICE names."""

import itertools
import os

import mlx.core as mx
import numpy as np
from attention import Problem, Setting, job_of, seconds
from mlx_lm.models.base import scaled_dot_product_attention
from mlx_lm.models.cache import BatchKVCache, KVCache

mx.set_default_device(getattr(mx, os.environ["MLX_DEVICE"]))

FLOATS = {"f32": mx.float32, "f16": mx.float16, "bf16": mx.bfloat16}
BITS = {"q8": 8, "q4": 4}


def cache_of(keys, values):
    cache = KVCache()
    mx.eval(cache.update_and_fetch(keys, values))
    return cache


def attention_setting(problem, dtype, batched):
    """Attends a left-padded batch, as mlx-lm does, or else each row by itself."""
    floats = FLOATS.get(dtype, mx.float16)
    keys, values = (
        mx.array(array).swapaxes(0, 1)[None].astype(floats)
        for array in (problem.keys, problem.values)
    )
    queries = mx.contiguous(mx.array(problem.queries).swapaxes(1, 2).astype(floats))

    def calls_of_layer():
        caches = [cache_of(keys[:, :, :n], values[:, :, :n]) for n in problem.lengths]
        if batched:
            batch = BatchKVCache.merge(caches)
            visible = mx.arange(batch.size()) >= batch.left_padding[:, None, None, None]
            return [(queries, batch.keys_and_values(), batch, visible)]
        if dtype in BITS:
            caches = [cache.to_quantized(bits=BITS[dtype]) for cache in caches]
        mask = "causal" if problem.query_count > 1 else None
        return [
            (queries[row : row + 1], cache.keys_and_values(), cache, mask)
            for row, cache in enumerate(caches)
        ]

    layers = [calls_of_layer() for _ in range(problem.layers)]
    mx.eval([call[:2] for calls in layers for call in calls])

    def attend(layer):
        # Quantized attention scales its queries in place, so it gets an array of its own.
        return [
            scaled_dot_product_attention(mx.array(query), *held, cache, problem.scale, mask)
            for query, held, cache, mask in layers[layer]
        ]

    return Setting(
        dtype + (", padded batch" if batched else ""),
        lambda indices: mx.eval([attend(layer) for layer in indices]),
        lambda: np.array(mx.concatenate(attend(0)).swapaxes(1, 2).astype(mx.float32)),
    )


def attention(dtypes, **options):
    problem = Problem(**options)
    ways = [False, True] if len(problem.lengths) > 1 else [False]
    return job_of(problem, [attention_setting(problem, t, way) for t in dtypes for way in ways])


class Model:
    """The f16 caches of a model's layers, as in bench/support/model.ts."""

    def __init__(self, layers, kvHeads, headDim):
        self.layer_count, self.kv_heads, self.head_dim = layers, kvHeads, headDim
        self.caches = []

    def tokens(self, rows, count, mark):
        tokens = mx.full((rows, self.kv_heads, count, self.head_dim), mark, mx.float16)
        mx.eval(tokens)
        return tokens

    def prefilled(self, count, mark):
        prompt = self.tokens(1, count, mark)
        return [cache_of(prompt, prompt) for _ in range(self.layer_count)]

    def step(self, token):
        """One evaluation for all layers. No view outlives it, so that MLX can write in place."""
        for cache in self.caches:
            cache.update_and_fetch(token, token)
        mx.eval([cache.state for cache in self.caches])

    def digest(self):
        keys, _ = self.caches[-1].keys_and_values()
        return keys[:, 0, :, 0].astype(mx.float32).sum(axis=1).tolist()


def decoding(tokens, steps, **geometry):
    """The work of bench/append.ts."""
    model = Model(**geometry)
    token = model.tokens(1, 1, 1)
    model.caches = model.prefilled(tokens, 2)

    def append():
        for cache in model.caches:
            cache.trim(cache.offset - tokens)
        return sum(seconds(model.step, token) for _ in range(steps)) / steps

    def grow():
        model.caches = model.prefilled(tokens, 2)
        return max(seconds(model.step, token) for _ in range(steps))

    return {"append": append, "grow": grow, "digest": model.digest}


def batching(rows, tokens, **geometry):
    """The work of bench/batch.ts."""
    model = Model(**geometry)
    marks = itertools.count(1)
    prompts = [model.prefilled(tokens, next(marks)) for _ in range(rows)]
    model.caches = [BatchKVCache.merge(layer) for layer in zip(*prompts)]
    few, many = model.tokens(rows - 1, 1, 1), model.tokens(rows, 1, 1)

    def retire():
        for cache in model.caches:
            cache.filter(list(range(1, rows)))
        model.step(few)

    def admit(newcomer):
        for cache, layer in zip(model.caches, newcomer):
            cache.extend(layer)
        model.step(many)

    def turn_over():
        newcomer = [BatchKVCache.merge([each]) for each in model.prefilled(tokens, next(marks))]
        mx.eval([cache.state for cache in newcomer])
        return {"filter": seconds(retire), "merge": seconds(admit, newcomer)}

    return {"turnOver": turn_over, "digest": model.digest}
