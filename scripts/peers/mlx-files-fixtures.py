"""Has mlx-lm 0.32 write test/fixtures/mlx-lm/0.32, from the formula of that folder's README.

Usage: python scripts/peers/mlx-files-fixtures.py DIRECTORY
"""

import json
import sys
from pathlib import Path

import mlx.core as mx
import numpy as np
from mlx_lm.models import cache as C

HEADS = 2


def tokens(layer, start, count, dim, padding):
    """Keys and values of `count` columns from `start`, for rows with that left padding."""
    row, head, column, d = np.ogrid[: len(padding), :HEADS, start : start + count, :dim]
    position = column - np.array(padding)[row]
    base = 7 * position + 13 * head + 3 * d + 29 * layer + 17 * row
    return [((base + 101 * is_value) % 251 - 125) / 16 for is_value in (0, 1)]


def fed(cache, layer, chunks, dim=16, padding=(0,), dtype=mx.float16):
    # The file has a cache's unused capacity, which by default is hundreds of tokens.
    cache.step = 8
    start = 0
    for count in chunks:
        if isinstance(cache, C.ChunkedKVCache):
            cache.maybe_trim_front()
        planes = tokens(layer, start, count, dim, padding)
        cache.update_and_fetch(*(mx.array(plane).astype(dtype) for plane in planes))
        start += count
    return cache


def arrays(layer):
    cache = C.ArraysCache(2)
    for i, (shape, dtype) in enumerate([((1, 3, 16), mx.float16), ((1, 2, 8, 4), mx.float32)]):
        flat = ((5 * np.arange(np.prod(shape)) + 29 * layer + 101 * i) % 251 - 125) / 16
        cache[i] = mx.array(flat.reshape(shape)).astype(dtype)
    return cache


def trimmed(cache, count):
    cache.trim(count)
    return cache


def batch(cache, layer, chunks):
    return fed(cache, layer, chunks, padding=PADDING)


PADDING = [1, 3, 0]
DECODED = [10] + [1] * 27

FILES = {
    "mixed": [
        trimmed(fed(C.KVCache(), 0, DECODED + [2]), 2),
        fed(C.RotatingKVCache(16, keep=4), 1, DECODED),
        fed(C.RotatingKVCache(8), 2, [4, 33]),
        fed(C.RotatingKVCache(64, keep=4), 3, DECODED),
        fed(C.ChunkedKVCache(8), 4, [17, 20]),
        fed(C.ConcatenateKVCache(), 5, DECODED, dtype=mx.bfloat16),
        C.CacheList(arrays(6), C.CacheList(fed(C.KVCache(), 6, [37], dtype=mx.float32))),
    ],
    "batch": [
        batch(C.BatchKVCache(PADDING), 0, [12] + [1] * 9),
        batch(C.BatchRotatingKVCache(16, PADDING), 1, [12] + [1] * 9),
        batch(C.BatchRotatingKVCache(8, PADDING), 2, [12, 9]),
        batch(C.BatchRotatingKVCache(32, PADDING), 3, [12] + [1] * 9),
    ],
    "quantized": [
        fed(C.QuantizedKVCache(32, 4), 0, [3], dim=64, dtype=mx.bfloat16),
        fed(C.QuantizedKVCache(32, 8), 1, [3], dim=64, dtype=mx.float32),
    ],
    "three-bits": [fed(C.QuantizedKVCache(64, 4), 0, [1], dim=64)],
    "never-written": [fed(C.KVCache(), 0, [1]), C.KVCache()],
}
FILES["three-bits"].append(fed(C.KVCache(), 1, [1], dim=64).to_quantized(64, 3))


def dequantized(cache):
    """The keys and the values of the last token, by MLX's own arithmetic in float32."""
    planes = []
    for codes, scales, biases in cache.keys_and_values():
        wide = [part.astype(mx.float32) for part in (scales, biases)]
        values = mx.dequantize(codes, *wide, group_size=cache.group_size, bits=cache.bits)
        planes.append(values[0, :, -1].flatten().tolist())
    return planes


directory = Path(sys.argv[1])
for name, layers in FILES.items():
    C.save_prompt_cache(str(directory / f"{name}.safetensors"), layers, {"model": "synthetic"})
last_tokens = [dequantized(cache) for cache in FILES["quantized"]]
(directory / "quantized.json").write_text(json.dumps(last_tokens) + "\n")
