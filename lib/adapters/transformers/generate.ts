import { types } from 'node:util';
import { KVCache } from '../../caches/kv-cache';
import { ModelCache } from '../../caches/model-cache';
import type { StorageType } from '../../device/dtype';
import { assertLive } from '../../device/handle';
import { checkKVOptions, type KVCacheOptions } from '../../models/kv';
import { EPOCH, PrefixCache } from '../../prefix/prefix-cache';
import * as check from '../../util/check';
import { expected, hasCode, show } from '../../util/errors';
import { checkModel, type Graph, graphOf, unsupported } from './graph';
import { HostBuffers, type Loan } from './host-buffers';
import type {
  GenerateArguments,
  Generated,
  PastKeyValues,
  PeerModel,
  PeerTensorClass,
  TokenTensor,
} from './peer';
import { appendPresent, findMisshapen, pastOf } from './state';

/** How `withPrefixCache` stores K/V. Any type but the model's own may change its output. */
export interface StorageOptions {
  /** How keys are stored. Default: in the type that the model gives them. */
  dtype?: StorageType | undefined;
  /** How values are stored. Default: like keys. */
  valueDtype?: StorageType | undefined;
  /** Values that share a scale and a bias in q8 and q4: 32, 64 (the default) or 128. */
  groupSize?: number | undefined;
  /** Rotates heads before they are quantized, as in a `KVCache`. Default false. */
  rotate?: boolean | undefined;
  /** How many of a prompt's last tokens are also kept unquantized. Default 0. */
  exactTokens?: number | undefined;
}

/** The `prefix_cache` argument that `generate`, or a pipeline, takes beside its own. */
export interface ReuseOptions {
  /** Prompts share state only under the same salt, such as a tenant's name. */
  salt?: string | undefined;
  /** Told how many tokens of the prompt are reused, before the model runs. */
  onRestore?: ((tokens: number) => void) | undefined;
}

/**
 * The same model, with a `generate` that prefills only what `prefixes` does not hold, and stores
 * what it computed. `model` itself is unchanged. A model with state other than the keys and values
 * of one text decoder is `ERR_UNSUPPORTED`.
 *
 * @example
 * ```js
 * // Needs a model
 * import { pipeline } from '@huggingface/transformers';
 * import { openDevice, PrefixCache } from 'metal-kv';
 * import { withPrefixCache } from 'metal-kv/transformers';
 *
 * const chat = await pipeline('text-generation', process.env.MODEL, { dtype: 'fp32' });
 * const prefixes = new PrefixCache(openDevice(), { maxBytes: 2 ** 30, namespace: 'my-model@1' });
 * chat.model = withPrefixCache(chat.model, prefixes, { dtype: 'f16' });
 * ```
 */
export function withPrefixCache<Model extends { generate(args: never): Promise<unknown> }>(
  model: Model,
  prefixes: PrefixCache,
  options?: StorageOptions,
): Model {
  const generator = new Generator(checkModel(model), prefixes, options);
  const generate = (args: GenerateArguments): Promise<unknown> => generator.generate(args);
  return new Proxy(model, {
    get: (target, key): unknown => (key === 'generate' ? generate : Reflect.get(target, key)),
  });
}

const STORAGE_OPTIONS = ['dtype', 'valueDtype', 'groupSize', 'rotate', 'exactTokens'] as const;

/** With one of these, the tokens alone do not say what the K/V are. */
const OWN_STATE = ['past_key_values', 'position_ids', 'inputs_embeds'];

class Generator {
  readonly #model: PeerModel;
  readonly #prefixes: PrefixCache;
  readonly #graph: Graph;
  readonly #layers: KVCacheOptions[];
  readonly #buffers = new HostBuffers();

  constructor(model: PeerModel, prefixes: unknown, options: unknown) {
    if (!(prefixes instanceof PrefixCache)) throw expected('prefixes', 'a PrefixCache', prefixes);
    assertLive(prefixes, 'prefixes');
    const given = check.options('options', options, STORAGE_OPTIONS);
    this.#model = model;
    this.#prefixes = prefixes;
    this.#graph = graphOf(model);
    this.#layers = this.#graph.layers.map(({ keys, values }) =>
      checkKVOptions({
        kvHeads: keys.heads,
        headDim: keys.dim,
        valueDim: values.dim,
        ...given,
        dtype: given.dtype ?? keys.dtype,
      }),
    );
  }

  async generate({ prefix_cache, ...args }: GenerateArguments = {}): Promise<unknown> {
    const reuse = checkReuse(prefix_cache);
    const prompt = reusablePrompt(args);
    if (!prompt || prompt.data.length > this.#graph.maxTokens) {
      reuse.onRestore?.(0);
      return this.#model.generate(args);
    }
    const salt = JSON.stringify([this.#graph.identity, reuse.salt]);
    const { device } = this.#prefixes;
    using cache = new ModelCache(this.#layers.map((layer) => new KVCache(device, layer)));
    using loan = this.#buffers.borrow();
    const past = await this.#restore(cache, prompt, salt, loan);
    reuse.onRestore?.(cache.offset);
    const generated = (await this.#model.generate({
      ...args,
      ...(past && resumeArguments(prompt, past)),
      return_dict_in_generate: true,
    })) as Generated;
    await this.#store(cache, generated, salt);
    return wantsDictionary(this.#model, args) ? generated : generated.sequences;
  }

  /** Leaves the cache as long as the result, or empty if there is none. */
  async #restore(
    cache: ModelCache<KVCache>,
    prompt: TokenTensor,
    salt: string,
    loan: Loan,
  ): Promise<PastKeyValues | undefined> {
    try {
      const [tokens, epoch] = [prompt.data.slice(), this.#prefixes[EPOCH]];
      const reused = await this.#prefixes.restore(cache, tokens, { salt });
      if (reused === 0) return undefined;
      const label = { epoch, salt, tokens: tokens.subarray(0, reused) };
      return pastOf(cache, this.#graph, classOf(prompt), loan, label);
    } catch (error) {
      if (!hasCode(error, 'ERR_OUT_OF_MEMORY')) throw error;
      cache.clear();
      return undefined;
    }
  }

  async #store(cache: ModelCache<KVCache>, generated: Generated, salt: string): Promise<void> {
    const { sequences, past_key_values: present } = generated;
    const tokens = sequences.data.length - 1; // the last one has not been through the model
    const odd = findMisshapen(this.#graph, present, tokens);
    if (odd) {
      const dims = show(present[odd.name]?.dims);
      throw unsupported(this.#model, `after ${tokens} tokens, '${odd.name}' is ${dims}`);
    }
    if (tokens > this.#graph.maxTokens) return;
    try {
      appendPresent(cache, this.#graph, present);
      await this.#prefixes.insert(cache, sequences.data, { salt });
    } catch (error) {
      // A finished answer is worth more than the news that there was nowhere to keep its state.
      if (!hasCode(error, 'ERR_OUT_OF_MEMORY') && !hasCode(error, 'ERR_DISPOSED')) throw error;
    }
  }
}

function checkReuse(options: unknown): ReuseOptions {
  const { salt, onRestore } = check.options('prefix_cache', options, ['salt', 'onRestore']);
  return {
    salt: salt === undefined ? undefined : check.string('salt', salt),
    onRestore: check.listener('onRestore', onRestore),
  };
}

/** The prompt of a call that has one row, no padding, and no state of its own. */
function reusablePrompt(args: GenerateArguments): TokenTensor | undefined {
  const prompt = args.input_ids ?? args.inputs;
  if (!isOneRow(prompt) || OWN_STATE.some((name) => args[name])) return undefined;
  const mask = args.attention_mask;
  if (!mask) return prompt;
  const whole = isOneRow(mask) && mask.data.length === prompt.data.length;
  return whole && mask.data.every((visible) => visible === 1n) ? prompt : undefined;
}

function isOneRow(value: unknown): value is TokenTensor {
  const { dims, data } = (value ?? {}) as Partial<TokenTensor>;
  return dims?.length === 2 && dims[0] === 1 && dims[1] > 0 && types.isBigInt64Array(data);
}

function classOf(tensor: TokenTensor): PeerTensorClass {
  return tensor.constructor as PeerTensorClass;
}

/** Given a past and no mask, transformers.js would take the whole prompt as coming after it. */
function resumeArguments(prompt: TokenTensor, past: PastKeyValues): GenerateArguments {
  const TensorClass = classOf(prompt);
  const ones = new BigInt64Array(prompt.data.length).fill(1n);
  return {
    past_key_values: past,
    attention_mask: new TensorClass('int64', ones, [...prompt.dims]),
  };
}

/** From the same places as in transformers.js, and in its order. */
function wantsDictionary(model: PeerModel, args: GenerateArguments): boolean {
  return (
    [args, args.generation_config, model.generation_config, model.config]
      .map((source) => source?.return_dict_in_generate)
      .find((wanted) => wanted !== undefined) ?? false
  );
}
