"""Records the attention of tiny random models in transformers, for test/config/attention.test.ts.

Each file has the model's config, and for each decoder layer the queries that it attended with and
what it got. A layer that computes keys and values has those too. Every tensor is [tokens, heads, size].
"""

import inspect
import json
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AttentionInterface, AttentionMaskInterface, AutoConfig, AutoModel
from transformers.masking_utils import eager_mask
from transformers.models.gemma4.modeling_gemma4 import create_masks_for_vision_model

from tiny_models import FULL, SLIDING

FIXTURES = Path(__file__).resolve().parents[2] / "test/fixtures/attention"

# More than a page, and more than two windows or chunks.
TOKENS = 37
IMAGE = (9, 14)

COMMON = dict(vocab_size=50, hidden_size=16, intermediate_size=16, num_attention_heads=2, pad_token_id=0)
GEMMA = dict(
    COMMON, num_hidden_layers=5, num_kv_shared_layers=2, num_key_value_heads=1, head_dim=8, sliding_window=6,
    layer_types=[SLIDING, FULL, SLIDING, SLIDING, FULL], vocab_size_per_layer_input=50,
    hidden_size_per_layer_input=4,
)
CONFIGS = dict(
    gemma3n=dict(GEMMA, model_type="gemma3n_text", laurel_rank=4),
    gemma4=dict(GEMMA, model_type="gemma4_text", global_head_dim=16, use_bidirectional_attention="vision"),
    llama4=dict(
        COMMON, model_type="llama4_text", num_hidden_layers=4, num_key_value_heads=1, head_dim=8,
        attention_chunk_size=10, intermediate_size_mlp=16, num_local_experts=2, floor_scale=8,
    ),
    # Its heads are no power of two, which ALiBi gives slopes of another series.
    bloom=dict(model_type="bloom", vocab_size=50, hidden_size=24, n_head=3, n_layer=2),
)


def by_token(tensor):
    return tensor[0].transpose(0, 1).contiguous().clone()


def make(fields):
    torch.manual_seed(1)
    config = AutoConfig.for_model(**json.loads(json.dumps(fields)))
    model = AutoModel.from_config(config, attn_implementation="eager").eval()
    # The usual weights are so small that every token would get the same attention.
    for weight in model.parameters():
        weight += 0.25 * torch.randn_like(weight)
    return model, torch.randint(1, 50, (1, TOKENS))


def record(fields):
    """The model's own attention runs, with its own mask, and is watched on the way in and out."""
    model, tokens = make(fields)
    attend = inspect.getmodule(model).eager_attention_forward
    tensors, scales = {}, []

    def watch(module, queries, keys, values, mask, **options):
        output, weights = attend(module, queries, keys, values, mask, **options)
        own = {} if getattr(module, "is_kv_shared_layer", False) else dict(keys=keys, values=values)
        for name, tensor in dict(own, queries=queries, output=output.transpose(1, 2)).items():
            tensors[f"{module.layer_idx}.{name}"] = by_token(tensor)
        scales.append(options["scaling"])
        return output, weights

    AttentionInterface.register("watched", watch)
    AttentionMaskInterface.register("watched", eager_mask)
    model.config._attn_implementation = "watched"
    if "use_bidirectional_attention" not in fields:
        model(tokens)
        return tensors, dict(scale=scales[0])
    blocks = torch.full((1, TOKENS), -1)
    blocks[0, slice(*IMAGE)] = 0
    masks = create_masks_for_vision_model(
        model.config, torch.zeros(1, TOKENS, 1), None, None, torch.arange(TOKENS)[None], blocks
    )
    model(tokens, attention_mask=masks)
    return tensors, dict(scale=scales[0], image=IMAGE)


def record_bloom(fields):
    """Its attention is no function of its own, so the projections around it are watched."""
    model, tokens = make(fields)
    heads, tensors = fields["n_head"], {}
    for layer, block in enumerate(model.h):
        attention = block.self_attention

        def before(_, __, fused, layer=layer, attention=attention):
            for name, tensor in zip(("queries", "keys", "values"), attention._reshape(fused)):
                tensors[f"{layer}.{name}"] = by_token(tensor)

        def after(_, inputs, layer=layer):
            tensors[f"{layer}.output"] = inputs[0].reshape(TOKENS, heads, -1).clone()

        attention.query_key_value.register_forward_hook(before)
        attention.dense.register_forward_pre_hook(after)
    model(tokens)
    slopes = model.build_alibi_tensor(torch.ones(1, 2), heads, torch.float32)[:, 0, 1]
    return tensors, dict(scale=attention.inv_norm_factor, alibiSlopes=slopes.tolist())


if __name__ == "__main__":
    FIXTURES.mkdir(exist_ok=True)
    for name, fields in CONFIGS.items():
        with torch.no_grad():
            tensors, options = (record_bloom if name == "bloom" else record)(fields)
        metadata = dict(model=json.dumps(dict(options, config=fields)))
        save_file(tensors, FIXTURES / f"{name}.safetensors", metadata)
