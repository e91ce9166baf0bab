// A real model past the end of its context.

import assert from 'node:assert/strict';
import { readFileSync } from 'node:fs';
import { before, test } from 'node:test';
import { KVCache, ModelCache } from 'metal-kv';
import { DEFAULT_MODEL, findModel } from '../../examples/server/decoder/hub.ts';
import { Model } from '../../examples/server/decoder/model.ts';
import { ChatTokenizer } from '../../examples/server/decoder/tokenizer.ts';
import { forward } from '../examples/support';
import { openBackend } from '../support/devices';
import { fixturePath } from '../support/fixtures';
import { chunks, range } from '../support/lists';
import { turned } from '../support/reference';
import { maxError, take } from '../support/values';

const LAYER = { kvHeads: 3, headDim: 64, dtype: 'f32' };
let model, passage;

before(async () => {
  const folder = await findModel(DEFAULT_MODEL);
  model = await Model.load(folder);
  const text = readFileSync(fixturePath('models/passage.txt'), 'utf8');
  passage = new ChatTokenizer(folder).encode(text).slice(0, 500);
});

const cacheOn = (device, options) =>
  new ModelCache(range(0, 30).map(() => new KVCache(device, { ...LAYER, ...options })));

/** The mean loss on the passage, read once more. */
async function lossOf(cache) {
  const logits = await forward(model, cache, [passage], range(0, passage.length - 1));
  const losses = logits.map(
    (scores, i) =>
      Math.log(scores.reduce((sum, score) => sum + Math.exp(score), 0)) - scores[passage[i + 1]],
  );
  return losses.reduce((a, b) => a + b) / losses.length;
}

test('with a window and sinks, the loss on a repeated text holds up to position 20,000', async (t) => {
  using device = openBackend('cpu');
  using cache = cacheOn(device, { window: 124, sinks: 4 });
  const losses = [];
  for (let round = 0; cache.offset < 20_000; round++) {
    if (round === 1 || round % 10 === 9) losses.push(await lossOf(cache));
    else await forward(model, cache, [passage], []);
  }
  t.diagnostic(`Loss by 1,000, then by every 5,000: ${losses.map((loss) => loss.toFixed(4))}`);
  for (const loss of losses) assert.ok(Math.abs(loss / losses[0] - 1) < 0.05, `${losses}`);
});

test('after a discard, the logits are those of keys that were turned in float64', async (t) => {
  using device = openBackend('cpu');
  using cache = cacheOn(device);
  using reference = cacheOn(device);
  const tokens = range(0, 2048).map((i) => passage[(i * 7) % passage.length]);
  for (const chunk of chunks(tokens, 512)) await forward(model, cache, [chunk], []);
  cache.layers.forEach((layer, i) => {
    const fetched = layer.fetch();
    const [keys, values] = [fetched.keys, fetched.values].map((all) => chunks(take(all), 192));
    const moved = keys.slice(1028).map((key) => turned(key, 64, model.rope, -1024));
    const kept = [[...keys.slice(0, 4), ...moved], values.toSpliced(4, 1024)];
    reference.layers[i].append(...kept.map((list) => Float32Array.from(list.flat())));
  });
  cache.discard(4, 1028, { rope: model.rope });

  const next = [passage.slice(0, 16)];
  const [ours, wanted] = [await forward(model, cache, next), await forward(model, reference, next)];
  const error = Math.max(...ours.map((logits, i) => maxError(logits, wanted[i])));
  t.diagnostic(`The largest difference of a logit: ${error}`);
  assert.ok(error < 1e-3, `${error}`);
});
