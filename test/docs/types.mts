// What a strict program can write without a cast. reference.test.ts compiles it and runs it.

import { deepEqual } from 'node:assert/strict';
import {
  type AnyCache,
  type HostInput,
  KVCache,
  loadCache,
  ModelCache,
  openDevice,
  type PrefillOptions,
  RecurrentCache,
  saveCache,
} from 'metal-kv';

using device = openDevice({ threads: undefined });
const list = (...numbers: number[]) => Int32Array.from(numbers);

// Typed arrays serve as lists of numbers.
const cache = new KVCache(device, { kvHeads: 1, headDim: 2, window: undefined });
const tokens = { data: new Float32Array(12), shape: list(2, 3, 1, 2) };
cache.preparePrefill({ lengths: list(3, 2), leftPadding: list(0, 1) });
cache.append(tokens, device.tensor(tokens.data, tokens.shape));
cache.finalizePrefill();
cache.specRoundBegin();
cache.append(tokens, tokens);
cache.specRoundRollback(list(1, 3));
deepEqual([cache.canRewind(list(4, 6)), cache.rewind(list(2, 5))], [false, true]);
cache.filterRows(list(1));
cache.prepareSnapshots(list(9));
deepEqual(cache.rowOffsets, [5]);
deepEqual(new RecurrentCache(device, { shapes: [list(2, 3)] }).shapes, [[2, 3]]);

// A program's own values of these types still hold plain arrays.
export const listsOf = (input: HostInput, prefill: PrefillOptions): (readonly number[])[] => [
  input.shape,
  prefill.lengths,
];

// `kind` narrows what a file or a config gives.
function sizesOf(any: AnyCache): number[] {
  switch (any.kind) {
    case 'kv':
      return [any.headDim];
    case 'mla':
      return [any.kvLoraRank];
    case 'hidden':
      return [any.width];
    case 'recurrent':
      return any.shapes.flat();
    case 'model':
      return any.layers.flatMap(sizesOf);
  }
}
const model = ModelCache.fromConfig(device, { model_type: 'llama', num_hidden_layers: 2 });
await saveCache(model, 'model.safetensors');
deepEqual(sizesOf(model), [128, 128]);
deepEqual(sizesOf((await loadCache(device, 'model.safetensors')).cache), [128, 128]);
