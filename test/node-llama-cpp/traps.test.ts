// States that would be silently wrong if they were stored, shared or rewound.

import assert from 'node:assert/strict';
import { copyFileSync, readFileSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { describe } from 'node:test';
import {
  ask,
  assertAsIfCold,
  finish,
  ggufOf,
  largestDifference,
  peer,
  type Rig,
  rigTest,
  ROUNDING,
  tokensOf,
} from './rig';

const PROMPT = tokensOf(200, 0);

describe('a shifted state is never stored', () => {
  const SHIFTS = {
    'by erasing a range': (sequence) => sequence.eraseContextTokenRanges([{ start: 20, end: 90 }]),
    'by adapting': (sequence) => sequence.adaptStateToTokens(PROMPT.toSpliced(20, 70)),
    'by a long prompt': (sequence) => sequence.evaluateWithoutGeneratingNewTokens(tokensOf(330, 1)),
    async 'by a long answer'(sequence) {
      const steps = sequence.evaluate(tokensOf(300, 1));
      for (let i = 0; i < 20; i++) await steps.next();
      await steps.return();
    },
    async 'by a call that goes past the adapter'(sequence) {
      const { eraseContextTokenRanges } = Object.getPrototypeOf(sequence);
      await eraseContextTokenRanges.call(sequence, [{ start: 20, end: 90 }]);
    },
    async 'in a file that the user loads'(sequence, rig: Rig) {
      await using plain = sequence.context.getSequence();
      await ask(plain, PROMPT);
      await plain.eraseContextTokenRanges([{ start: 20, end: 90 }]);
      await plain.saveStateToFile(join(rig.folder, 'state'));
      await sequence.loadStateFromFile(join(rig.folder, 'state'), { acceptRisk: true });
    },
  };
  for (const [how, shift] of Object.entries(SHIFTS)) {
    rigTest(how, async (rig) => {
      const context = await rig.context('llama');
      const strategy = () => [{ start: 20, end: 120 }];
      const sequence = await rig.cached(context, {}, { contextShift: { strategy } });
      await ask(sequence, PROMPT);
      await rig.prefixes.flush();
      await shift(sequence, rig);
      const prompt = [...sequence.contextTokens, ...tokensOf(10, 2)];
      const shifted = await finish(sequence, prompt);
      await rig.prefixes.flush();

      const { reused, logits } = await rig.askOnce(context, prompt);
      assert.equal(reused, 20);
      await assertAsIfCold(context, prompt, logits);
      assert.ok(largestDifference(logits, shifted) > 3 * ROUNDING);

      // A new prompt makes the sequence sound again.
      const fresh = [PROMPT[0], ...tokensOf(50, 3)];
      await ask(sequence, fresh);
      await sequence.dispose();
      assert.equal((await rig.askOnce(context, fresh)).reused, 50);
    });
  }

  rigTest('but what came before the shift is', async (rig) => {
    const context = await rig.context('llama');
    const prompt = tokensOf(500, 0);
    const steps = (await rig.cached(context)).evaluate(prompt);
    for (let i = 0; i < 20; i++) await steps.next();
    assert.equal((await rig.askOnce(context, prompt)).reused, 499);
  });
});

describe('a restored window is not rewound past its start', () => {
  const shorter = [...PROMPT.slice(0, 189), 50, 51];
  const adapt = (sequence) => sequence.adaptStateToTokens(shorter.slice(0, -1), false);
  const erase = (sequence) => sequence.eraseContextTokenRanges([{ start: 189, end: 999 }]);
  for (const [rewind, swaFullCache] of [
    [adapt, false],
    [adapt, true],
    [erase, false],
  ] as const) {
    rigTest(
      `${rewind === adapt ? 'adapting' : 'erasing'}, swaFullCache ${swaFullCache}`,
      async (rig) => {
        const context = await rig.context('gemma3', { swaFullCache });
        await rig.askOnce(context, PROMPT);
        const sequence = await rig.cached(context);
        assert.equal((await ask(sequence, PROMPT)).reused, 199);
        await rewind(sequence);
        await assertAsIfCold(context, shorter, await finish(sequence, shorter));
      },
    );
  }
});

rigTest("the engine's checkpoints of another prompt do not outlive a restore", async (rig) => {
  const context = await rig.context('lfm2');
  await rig.askOnce(context, PROMPT);
  const sequence = await rig.cached(context);
  await ask(sequence, [...PROMPT.slice(0, 5), ...tokensOf(60, 1)]);
  await sequence.takeCheckpoint();
  await ask(sequence, PROMPT);
  const shorter = [...PROMPT.slice(0, 100), 50];
  await assertAsIfCold(context, shorter, (await ask(sequence, shorter)).logits);
});

rigTest('a prompt with a doubled first token shares only that token', async (rig) => {
  const context = await rig.context('llama');
  await rig.askOnce(context, PROMPT);
  assert.equal((await rig.askOnce(context, [PROMPT[0], ...PROMPT])).reused, 1);
});

rigTest('a prefix longer than the context is restored as far as it fits', async (rig) => {
  const prompt = tokensOf(400, 0);
  await rig.askOnce(await rig.context('llama'), prompt);
  const sequence = await rig.cached(await rig.context('llama', { contextSize: 256 }));
  await sequence.adaptStateToTokens(prompt, false);
  assert.deepEqual(sequence.contextTokens, prompt.slice(0, 255));
});

rigTest('only equal weights, adapters, RoPE settings, layouts and salts share', async (rig) => {
  const { readGgufFileInfo } = await peer;
  const [copy, altered] = ['copy', 'altered'].map((name) => join(rig.folder, `${name}.gguf`));
  copyFileSync(ggufOf('llama'), copy);
  // One bit in the embedding of the first token, which no probe uses.
  const { tensorInfo } = await readGgufFileInfo(copy);
  const bytes = readFileSync(copy);
  bytes[Number(tensorInfo.find(({ name }) => name === 'token_embd.weight').fileOffset)] ^= 1;
  writeFileSync(altered, bytes);

  const lora = (scale: number) => ({
    lora: { adapters: [{ filePath: ggufOf('llama-lora'), scale }] },
  });
  const rope = (rope: object) => ({ metadataOverrides: { llama: { rope } } });
  const VARIANTS = {
    usual: {},
    weights: { model: { modelPath: altered } },
    lora: { context: lora(1) },
    'lora at half': { context: lora(0.5) },
    'rope base': { model: rope({ freq_base: 20000.5 }) },
    'rope scaling': { model: rope({ scaling: { type: 'linear', factor: 1.5 } }) },
    transposed: { context: { flashAttention: false } },
    bf16: { context: { experimentalKvCacheKeyType: 'BF16' } },
    salt: { options: { salt: 'tenant' } },
    'empty salt': { options: { salt: '' } },
  };
  const reusedBy = async ({ context = {}, model = {}, options = {} }) => {
    const opened = await rig.context('llama', { flashAttention: true, ...context }, model);
    return (await rig.askOnce(opened, PROMPT, options)).reused;
  };
  for (const [name, variant] of Object.entries(VARIANTS)) {
    assert.deepEqual([name, await reusedBy(variant), await reusedBy(variant)], [name, 0, 199]);
  }
  assert.equal(await reusedBy({ model: { modelPath: copy } }), 199);

  const options = { hashWeights: false };
  assert.equal(await reusedBy({ options }), 0);
  assert.equal(await reusedBy({ options, model: { modelPath: altered } }), 199);
});
