// Records the states of a tiny DeepSeek-V4 in test/fixtures/llama.
//
// Usage: PYTHON=path/to/python npx tsx scripts/peers/deepseek4-fixtures.ts    (needs: pip install gguf)

import { join } from 'node:path';

import { ROOT, runScript } from '../run';
import { python, runLlama, scratch } from './engines';

const TOKENS = Array.from({ length: 140 }, (_, i) => 5 + ((i * 37) % 250));
const PARENT_TOKENS = 132;

void runScript(async () => {
  python('tiny-deepseek4.py', scratch);
  const model = join(scratch, 'deepseek4.gguf');
  const [parent, child] = ['parent', 'child'].map((role) =>
    join(ROOT, `test/fixtures/llama/deepseek4-${role}.bin`),
  );
  await runLlama(model, 'transposed', { tokens: TOKENS.slice(0, PARENT_TOKENS), save: parent });
  await runLlama(model, 'transposed', {
    load: parent,
    tokens: TOKENS.slice(PARENT_TOKENS),
    save: child,
  });
});
