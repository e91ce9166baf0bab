// The example decoder beside mlx-lm, on the tiny models of scripts/peers/record-models.py.

import assert from 'node:assert/strict';
import { cpSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { test } from 'node:test';
import { readJson } from '../../examples/server/decoder/config.ts';
import { Model } from '../../examples/server/decoder/model.ts';
import { fixturePath } from '../support/fixtures';
import { maxError } from '../support/values';
import { forward, scratchFolder, testBackends } from './support';

const flat = (matrix) => matrix.flatMap((row) => [...row]);

for (const type of ['llama', 'mistral', 'qwen2', 'qwen3']) {
  const name = `a tiny ${type} gives mlx-lm's logits to rows that advance by different steps`;
  testBackends(name, async (device) => {
    const folder = fixturePath(`models/tiny-${type}`);
    const { tokens, logits } = readJson(folder, 'logits.json');
    const model = await Model.load(folder, 1);
    using cache = model.newCache(device);
    const rows = [[], []];
    for (const lengths of [
      [7, 2],
      [1, 0],
      [0, 1],
      [2, 7],
    ]) {
      const inputs = rows.map(({ length }, r) => tokens.slice(length, length + lengths[r]));
      const found = await forward(model, cache, inputs);
      rows.forEach((row, r) => row.push(...found.splice(0, lengths[r])));
    }
    for (const row of rows) assert.ok(maxError(flat(row), flat(logits)) < 1e-4);
  });
}

test('a model is refused if the decoder would give it wrong logits', async () => {
  for (const [type, changes, message] of [
    ['qwen2', { tie_word_embeddings: false }, /no weight named lm_head/],
    ['qwen2', { model_type: 'qwen3' }, /no weight named .*q_norm/],
    ['llama', { rope_traditional: true }, /rope_traditional is true/],
  ] as const) {
    const folder = scratchFolder();
    cpSync(fixturePath(`models/tiny-${type}`), folder, { recursive: true });
    const config = { ...readJson<object>(folder, 'config.json'), ...changes };
    writeFileSync(join(folder, 'config.json'), JSON.stringify(config));
    await assert.rejects(Model.load(folder, 1), message);
  }
});
