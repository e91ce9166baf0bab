// Whatever fails costs a cold prefill, and leaves no file and no broken sequence.

import assert from 'node:assert/strict';
import {
  mkdirSync,
  readdirSync,
  readFileSync,
  statSync,
  truncateSync,
  writeFileSync,
} from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { afterEach, describe, mock, test } from 'node:test';
import { setTimeout } from 'node:timers/promises';
import { withPrefixCache } from '../../dist/node-llama-cpp';
import { ask, Rig, rigTest, tokensOf } from './rig';

const PROMPT = tokensOf(200, 0);

const TEMPORARY_FOLDER = tmpdir();
afterEach(() => void (process.env.TMPDIR = TEMPORARY_FOLDER));

/** Puts `hook` before a method of the engine itself, beneath the adapter. */
function intercept(sequence, name: string, hook: (path: string) => unknown) {
  const own = sequence[name].bind(sequence);
  sequence[name] = async (path, ...rest) => (await hook(path), own(path, ...rest));
  return sequence;
}

for (const name of ['llama', 'gemma3', 'lfm2']) {
  rigTest(`${name}: a load that fails near its end leaves a working sequence`, async (rig) => {
    const context = await rig.context(name);
    const cold = await rig.askOnce(context, PROMPT);
    const sequence = intercept(context.getSequence(), 'loadStateFromFile', (path) =>
      truncateSync(path, statSync(path).size - 100),
    );
    await withPrefixCache(sequence, rig.prefixes, { onError: (error) => rig.errors.push(error) });
    await ask(sequence, [...PROMPT.slice(0, 30), ...tokensOf(5, 1)]);
    assert.deepEqual(await ask(sequence, PROMPT), cold);
    assert.match(rig.errors.splice(0).join(), /Failed to load state/);
  });
}

rigTest('a save that fails is tried again', async (rig) => {
  const context = await rig.context('llama');
  const sequence = await rig.cached(context);
  mock.method(sequence, 'saveStateToFile', () => Promise.reject(new Error('full')), { times: 1 });
  await ask(sequence, PROMPT);
  await rig.prefixes.flush();
  assert.deepEqual(rig.errors.splice(0).map(String), ['Error: full']);
  await sequence.dispose();
  assert.equal((await rig.askOnce(context, PROMPT)).reused, 199);
});

rigTest('without a temporary folder, prompts are computed', async (rig) => {
  const context = await rig.context('llama');
  const cold = await rig.askOnce(context, PROMPT);
  await rig.prefixes.flush();
  process.env.TMPDIR = join(rig.folder, 'absent');
  assert.deepEqual(await rig.askOnce(context, PROMPT), cold);
  await rig.prefixes.flush();
  const codes = rig.errors.splice(0).map(({ code }) => code);
  assert.deepEqual(codes, ['ERR_IO', 'ERR_IO']);
});

test('a device that is too small costs only the reuse', async () => {
  await using rig = new Rig('cpu', { memoryLimit: 2 ** 17 });
  const context = await rig.context('llama');
  const cold = await ask(context.getSequence(), PROMPT);
  for (let i = 0; i < 2; i++) assert.deepEqual(await rig.askOnce(context, PROMPT), cold);
  await rig.prefixes.flush();
  const codes = rig.errors.splice(0).map(({ code }) => code);
  assert.deepEqual(new Set(codes), new Set(['ERR_OUT_OF_MEMORY']));
});

rigTest('a sequence outlives its cache, wherever that is disposed', async (rig) => {
  const context = await rig.context('llama');
  const cold = await ask(context.getSequence(), PROMPT);
  for (const wait of [0, 1, 3, 8, 13, 20]) {
    const { prefixes } = rig;
    await rig.askOnce(context, PROMPT);
    await using sequence = await rig.cached(context);
    const disposed = setTimeout(wait).then(() => prefixes.dispose());
    assert.deepEqual((await ask(sequence, PROMPT)).logits, cold.logits);
    await disposed;
    await sequence.clearHistory();
    assert.deepEqual(await ask(sequence, PROMPT), cold);
    await rig.restart();
  }
});

rigTest('a sequence is attached though the one before it is disposed meanwhile', async (rig) => {
  const context = await rig.context('llama');
  const doomed = context.getSequence();
  const failing = withPrefixCache(doomed, rig.prefixes).catch(() => {});
  const attaching = rig.cached(context);
  await doomed.dispose();
  await failing;
  await using sequence = await attaching;
  assert.equal((await ask(sequence, PROMPT)).reused, 0);
});

rigTest('a window that is not what the header says is not stored', async (rig) => {
  const context = await rig.context('gemma3');
  context.model.fileInfo.architectureMetadata.attention.sliding_window = 16;
  await rig.askOnce(context, PROMPT);
  await rig.prefixes.flush();
  assert.match(rig.errors.splice(0).join(), /holds positions 167 to 199, and not 183 to 199/);
  assert.equal(rig.prefixes.stats().entries, 0);
});

rigTest('temporary files are private, have no name, and are closed', async (rig) => {
  const folder = join(rig.folder, 'temporary');
  mkdirSync(folder);
  process.env.TMPDIR = folder;
  const context = await rig.context('llama');
  const descriptors = readdirSync('/dev/fd').length;
  const seen = [];
  const look = (path: string) => seen.push([statSync(path).mode & 0o777, readdirSync(folder)]);
  for (const name of ['saveStateToFile', 'loadStateFromFile']) {
    await using sequence = await withPrefixCache(
      intercept(context.getSequence(), name, look),
      rig.prefixes,
    );
    await ask(sequence, PROMPT);
  }
  await rig.prefixes.flush();
  // Two for the probe, a save and a load.
  assert.deepEqual(seen, Array(4).fill([0o600, []]));
  // They are closed in the background.
  const stillOpen = () => Math.max(0, readdirSync('/dev/fd').length - descriptors);
  for (let tries = 0; stillOpen() && tries < 200; tries++) await setTimeout(10);
  assert.equal(stillOpen(), 0);
});

describe('disposing waits for a save, and stores first', () => {
  const OWNERS = {
    sequence: (sequence) => sequence,
    context: (sequence) => sequence.context,
    model: (sequence) => sequence.model,
  };
  for (const [name, ownerOf] of Object.entries(OWNERS)) {
    rigTest(name, async (rig) => {
      for (const [seed, wait] of [0, 15].entries()) {
        const prompt = tokensOf(100, seed);
        const sequence = await rig.cached(await rig.context('llama'));
        intercept(sequence, 'saveStateToFile', () => setTimeout(30));
        await ask(sequence, prompt);
        if (wait) await setTimeout(wait);
        await ownerOf(sequence).dispose();
        await rig.prefixes.flush();
        assert.equal((await rig.askOnce(await rig.context('llama'), prompt)).reused, 99);
      }
    });
  }
});

describe('what is refused', () => {
  rigTest('wrong arguments', async (rig) => {
    const context = await rig.context('llama');
    const sequence = context.getSequence();
    const refuses = (code: string, message: RegExp, ...args) =>
      assert.rejects(withPrefixCache(...args), { code, message });
    await refuses('ERR_INVALID_ARGUMENT', /a LlamaContextSequence/, context, rig.prefixes);
    await refuses('ERR_INVALID_ARGUMENT', /a PrefixCache/, sequence, {});
    for (const name of ['salt', 'onRestore', 'onError', 'hashWeights', 'other']) {
      await refuses('ERR_INVALID_ARGUMENT', new RegExp(name), sequence, rig.prefixes, {
        [name]: 1,
      });
    }
    await ask(sequence, PROMPT);
    await refuses('ERR_STATE', /holds tokens/, sequence, rig.prefixes);
    assert.deepEqual(sequence.contextTokens, PROMPT);
    await refuses('ERR_STATE', /has a cache/, await rig.cached(context), rig.prefixes);
    await sequence.dispose();
    await refuses('ERR_DISPOSED', /sequence/, sequence, rig.prefixes);
  });

  const UNSUPPORTED = {
    'no attention layers': ({ model }) =>
      Object.defineProperty(model.fileInsights, 'isRecurrent', { value: true }),
    'neither full nor a sliding window': ({ model }) =>
      delete model.fileInfo.architectureMetadata.attention.sliding_window,
    'version 5': (sequence) => alterSaves(sequence, (bytes) => bytes.fill(5, 4, 5)),
    'a part that grows': (sequence) =>
      alterSaves(sequence, (bytes) => Buffer.concat([bytes, Buffer.alloc(bytes[8] * 4, 0xff)])),
  };
  function alterSaves(sequence, alter: (bytes: Buffer) => Buffer) {
    const own = sequence.saveStateToFile.bind(sequence);
    sequence.saveStateToFile = (path) =>
      own(path).then(() => writeFileSync(path, alter(readFileSync(path))));
  }
  for (const [reason, spoil] of Object.entries(UNSUPPORTED)) {
    rigTest(`a model with ${reason}, by name`, async (rig) => {
      const sequence = (await rig.context('gemma3')).getSequence();
      spoil(sequence);
      await assert.rejects(withPrefixCache(sequence, rig.prefixes), {
        code: 'ERR_UNSUPPORTED',
        message: new RegExp(`'gemma3.gguf' \\('gemma3'\\) in llama.cpp .*${reason}`),
      });
      assert.equal(sequence.nextTokenIndex, 0);
    });
  }
});
