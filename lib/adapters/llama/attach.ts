import { assertLive } from '../../device/handle';
import { PrefixCache } from '../../prefix/prefix-cache';
import * as check from '../../util/check';
import { expected, messageOf, MetalKVError } from '../../util/errors';
import { Engine } from './engine';
import { Keeper } from './keeper';
import { checkSequence, type PeerContext, type PeerModel, type PeerSequence } from './peer';
import { hashWeights, probe, type Profile } from './profile';
import { Shelf } from './shelf';

/** The options of `withPrefixCache`. */
export interface SequenceOptions {
  /** Prompts share state only under the same salt, such as a tenant's name. */
  salt?: string | undefined;
  /**
   * Told before each prompt is evaluated how many of its tokens need no prefill, and whether they
   * were loaded from the cache or the sequence held them already.
   */
  onRestore?: ((tokens: number, source: 'cache' | 'sequence') => void) | undefined;
  /** Told why a state could not be stored or loaded. Default: a process warning, the first time. */
  onError?: ((error: Error) => void) | undefined;
  /**
   * Whether to read the model's files once, to tell its weights from all others. Without that, the
   * cache's `namespace` has to. Default `true`.
   */
  hashWeights?: boolean | undefined;
}

const attached = new WeakSet<PeerSequence>();
const profiles = new WeakMap<PeerContext, Promise<Profile>>();
const weightHashes = new WeakMap<PeerModel, Promise<string>>();

/**
 * Makes an empty `LlamaContextSequence` start each prompt from the longest prefix in `prefixes`,
 * and store there what it computes. It gives back the same sequence. A model whose state cannot be
 * carried exactly is `ERR_UNSUPPORTED`.
 *
 * @example
 * ```js
 * // Needs llama
 * import { openDevice, PrefixCache } from 'metal-kv';
 * import { withPrefixCache } from 'metal-kv/node-llama-cpp';
 * import { getLlama } from 'node-llama-cpp';
 *
 * const model = await (await getLlama()).loadModel({ modelPath: process.env.MODEL });
 * const context = await model.createContext();
 * const prefixes = new PrefixCache(openDevice(), { maxBytes: 2 ** 30, namespace: 'chat' });
 * const sequence = await withPrefixCache(context.getSequence(), prefixes, { salt: 'tenant-a' });
 * ```
 */
export async function withPrefixCache<
  Sequence extends { adaptStateToTokens(tokens: never[]): Promise<void> },
>(sequence: Sequence, prefixes: PrefixCache, options?: SequenceOptions): Promise<Sequence> {
  const peer = checkSequence(sequence);
  if (!(prefixes instanceof PrefixCache)) throw expected('prefixes', 'a PrefixCache', prefixes);
  assertLive(prefixes, 'prefixes');
  const { salt, hashesWeights, listeners } = checkOptions(options);
  if (attached.has(peer)) throw new MetalKVError('ERR_STATE', 'The sequence has a cache already');
  if (peer.nextTokenIndex > 0) {
    throw new MetalKVError('ERR_STATE', 'The sequence holds tokens: call clearHistory() first');
  }

  attached.add(peer);
  try {
    const { context } = peer;
    const { model } = context;
    const profile = await once(profiles, context, () => guard(context, probe(peer)));
    const weights = hashesWeights && (await once(weightHashes, model, () => hashWeights(model)));
    const shelf = new Shelf(prefixes, profile, JSON.stringify([profile.identity, weights, salt]));
    Object.assign(peer, new Keeper(new Engine(peer, profile.window), shelf, listeners).changes());
    return sequence;
  } catch (error) {
    attached.delete(peer);
    throw error;
  }
}

/** Shares one result between all calls with that key. A failure is only that of the call that met it. */
function once<Key extends object, Value>(
  results: WeakMap<Key, Promise<Value>>,
  key: Key,
  compute: () => Promise<Value>,
): Promise<Value> {
  const known = results.get(key);
  if (known) return known.catch(() => once(results, key, compute));
  const result = compute();
  results.set(key, result);
  result.catch(() => results.delete(key));
  return result;
}

/** Makes disposing a context, or its model, wait for the probe and save its sequences first. */
function guard(context: PeerContext, probing: Promise<Profile>): Promise<Profile> {
  const dispose = context.dispose.bind(context);
  context.dispose = async () => {
    const keepers = Keeper.all().filter(({ engine }) => engine.sequence.context === context);
    await Promise.allSettled([probing, ...keepers.map((keeper) => keeper.close())]);
    await dispose();
  };
  return probing;
}

function checkOptions(options: unknown) {
  const given = check.options('options', options, ['salt', 'onRestore', 'onError', 'hashWeights']);
  check.listener('onRestore', given.onRestore);
  check.listener('onError', given.onError);
  const { onRestore = () => {}, onError = warnOnce } = given as SequenceOptions;
  return {
    salt: given.salt === undefined ? undefined : check.string('salt', given.salt),
    hashesWeights: check.boolean('hashWeights', given.hashWeights ?? true),
    listeners: {
      onRestore,
      onError(error: unknown): void {
        try {
          onError(error as Error);
        } catch (thrown) {
          warnOnce(thrown); // Nobody waits for a store, so there is no call to fail.
        }
      },
    },
  };
}

let hasWarned = false;

function warnOnce(error: unknown): void {
  if (!hasWarned) process.emitWarning(`A prefix was not reused: ${messageOf(error)}`, 'metal-kv');
  hasWarned = true;
}
