"""Runs models in mlx-lm, in f32, for engines.ts. The one argument is a JSON list of its `MlxRun`."""

import functools
import json
import sys
from pathlib import Path

import mlx.core as mx
import numpy as np
from huggingface_hub import snapshot_download
from mlx_lm.models.cache import load_prompt_cache, make_prompt_cache, save_prompt_cache
from mlx_lm.utils import load_model


@functools.cache
def model_of(name):
    patterns = ["config.json", "*.safetensors"]
    folder = name if Path(name).exists() else snapshot_download(name, allow_patterns=patterns)
    model, _ = load_model(Path(folder))
    model.set_dtype(mx.float32)
    return model


for run in json.loads(sys.argv[1]):
    model = model_of(run["model"])
    cache = load_prompt_cache(run["load"]) if "load" in run else make_prompt_cache(model)
    logits = model(mx.array([run["tokens"]]), cache=cache)[0]
    if run.get("trim"):
        for layer in cache:
            layer.keys, layer.values = (x[:, :, : layer.offset] for x in (layer.keys, layer.values))
    if "save" in run:
        save_prompt_cache(run["save"], cache, dict(tokens=json.dumps(run["tokens"])))
    np.array(mx.softmax(logits, axis=-1)).tofile(run["output"])
