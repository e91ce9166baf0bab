// Where fromConfig and ropeFromConfig part from a peer, and why. The names are those of the recorded
// cases, and end in .json for those of published configs.

/** What is refused, with the feature that the error names. */
export const REFUSED = {
  deepseek_v41: /compressed groups of tokens/,
  longcat_flash_ngram: /n-gram/,
  'deepseek_v4.json': /compressed groups of tokens/,
  'mllama.json': /cross-attention/,
  't5.json': /cross-attention/,
  'whisper.json': /cross-attention/,
};

/** For each reason that ropeFromConfig gives, the cases that it refuses so. */
export const UNSHIFTABLE = {
  'after RoPE has turned them': ['afm7', 'hunyuan', 'hunyuan_v1_dense', 'hunyuan_v1_moe'],
  'index keys': ['deepseek_v32', 'glm_moe_dsa', 'minimax_m3_vl'],
  'as the sequence grows': ['minicpm3'],
  'M-RoPE': [
    'glm4v_moe_text',
    'glm4v_text',
    'qwen2_5_omni_text',
    'qwen2_5_vl_text',
    'qwen2_vl',
    'qwen3_5',
    'qwen3_5_moe',
    'qwen3_omni_moe_text',
    'qwen3_vl',
    'qwen3_vl_moe',
  ],
};

/** For each reason, the comparisons that differ for it. */
export const DIFFERENCES = {
  'mlx-lm expands the latent into whole keys and values, which take many times the memory': [
    'deepseek_v2: mlx',
    'minicpm3: mlx',
    'youtu_llm: mlx',
    'deepseek_v2.json: mlx',
  ],
  "mlx-lm ignores the model's window or chunks": [
    'gemma2: mlx',
    'llama4_text: mlx',
    'plamo2: mlx',
    'phi3.json: mlx',
    'phi4mm.json: mlx',
  ],
  "The convolution's inputs stay in f32, since stored prefixes depend on it": [
    'qwen3_5: mlx',
    'qwen3_5_moe: mlx',
    'qwen3_next: mlx',
    'qwen3_5.json: mlx',
    'qwen3_5_moe.json: mlx',
    'qwen3_6.json: mlx',
    'qwen3_next.json: mlx',
  ],
  'mlx-lm has an empty cache for a layer whose attention became a linear map': [
    'nemotron-nas: mlx',
  ],
  "mlx-lm's window is one shorter than that of transformers and of the model's own server": [
    'mimo_v2_flash: mlx',
  ],
  "mlx-lm turns GLM's whole head, and transformers half of it": ['glm: mlx keys'],
  "transformers ignores the bases in MiMo's own keys, which mlx-lm reads": [
    'mimo_v2_flash: transformers keys',
  ],
  "transformers doubles the KV heads in the model's code, and its config class does not show it": [
    'mimo_v2_flash by default',
  ],
  'Layers that fill no group attend in mlx-lm, and are recurrent in transformers': [
    'bailing_hybrid: transformers',
  ],
  'A learned position is added to the input, so keys differ by position with no RoPE': [
    'gpt2: mlx keys',
    'gpt2: transformers keys',
    'gpt_bigcode: mlx keys',
    'gpt_bigcode: transformers keys',
    'opt: transformers keys',
  ],
  'transformers resets the recurrence at position 0, so the two keys have different inputs': [
    'recurrent_gemma: transformers keys',
  ],
  'The second run gates by its turned queries, so the two keys have different inputs': [
    'iquestloopcoder: mlx keys',
  ],
  'transformers ignores rotary_dim, which mlx-lm reads': ['minimax: transformers keys'],
  "mlx-lm has an indexer also in layers that reuse another's": ['glm5_2.json: mlx'],
  'A convolution over one token has no inputs to keep, and mlx-lm keeps that token': [
    'jamba.json: mlx',
  ],
  'It is Qwen 3.5 with packed weights, and mlx-lm runs it only with those': [
    'prism_hadamard_qwen35: run',
  ],
};
