import { readFileSync, writeFileSync } from 'node:fs';
import { loadCache, ModelCache, saveCache } from 'metal-kv';
import { loadMlxPromptCache } from 'metal-kv/mlx';
import { bytesOf, joinFile, splitFile } from '../support/cache-files';
import { describeBackends, trackDevices } from '../support/devices';
import { expectRejection } from '../support/errors';
import { range } from '../support/lists';
import { build, contentsOf, feed, layersOf, randomly } from '../support/plans';
import { makeRoll, pick, seeded } from '../support/random';
import { useScratchDirectory } from '../support/scratch';
import { maxError, sizeOf } from '../support/values';
import { expectTokens, fixture, synthetic } from './mlx-fixtures';

const scratch = useScratchDirectory();
const json = (...names) => JSON.parse(readFileSync(fixture(...names), 'utf8'));

function expectStates(layer, number) {
  expect(layer).toMatchObject({
    shapes: [
      [3, 16],
      [2, 8, 4],
    ],
    dtype: ['f16', 'f32'],
  });
  const wanted = layer.shapes.map((shape, state) =>
    range(0, sizeOf(shape)).map((index) => synthetic(5 * index + 29 * number + 101 * state)),
  );
  expect(contentsOf(layer)).toEqual(wanted);
}

/** `wanted` is a layer of expected.json. */
function expectLayer(layer, number, wanted) {
  if (wanted.children) {
    expect(layer).toBeInstanceOf(ModelCache);
    expect(layer.layers).toHaveLength(wanted.children.length);
    return wanted.children.forEach((child, i) => expectLayer(layer.layers[i], number, child));
  }
  if (wanted.stateTensors) return expectStates(layer, number);

  const { offset, positions, bits, keep = 0, maxSize, chunkSize } = wanted;
  expect(layer.rowOffsets).toEqual([offset].flat());
  expect(layer).toMatchObject({
    dtype: bits ? `q${bits}` : wanted.dtype.toLowerCase(),
    window: maxSize ? maxSize - keep : chunkSize,
    chunkSize,
    sinks: keep,
  });
  (Array.isArray(offset) ? positions : [positions]).forEach((held, row) => {
    // No query sees the tokens before the first whole chunk.
    const seen = chunkSize ? held.slice(held.findIndex((at) => at % chunkSize === 0)) : held;
    const queries = chunkSize ? seen.length : 1;
    expectTokens(layer, number, seen, { row, queries, tolerance: bits ? 0.07 : 0 });
  });
  for (const { tensor, position, head, float32 } of wanted.dequantized ?? []) {
    const all = contentsOf(layer)[tensor === 'keys' ? 0 : 1];
    const start = (position * layer.kvHeads + head) * layer.headDim;
    expect(all.slice(start, start + layer.headDim)).toEqual(float32);
  }
}

describeBackends('loadMlxPromptCache', (open) => {
  const load = async (...names) => (await loadMlxPromptCache(open(), fixture(...names))).cache;

  test.each(Object.entries(json('0.31/expected.json').files))('reads %s', async (name, wanted) => {
    const { cache, metadata } = await loadMlxPromptCache(open(), fixture('0.31', name));
    using model = cache;
    expect(metadata).toEqual(wanted.userMetadata);
    expect(model.layers).toHaveLength(wanted.layers.length);
    wanted.layers.forEach((layer, i) => expectLayer(model.layers[i], i, layer));
    using fork = model.fork();
    feed(fork, 3, randomly(seeded(1)));
    expect(fork.offset).toBe(model.offset + 3);
  });

  test('reads the layout of 0.32, without unused capacity', async () => {
    using model = await load('0.32/mixed.safetensors');
    const [trimmed, wrapped, prefilled, growing, chunked, concatenated, list] = model.layers;
    expect(layersOf(model).map((layer) => layer.offset)).toEqual(Array(8).fill(37));
    expectTokens(trimmed, 0, range(0, 37));
    expectTokens(wrapped, 1, [...range(0, 4), ...range(25, 37)]);
    expectTokens(prefilled, 2, range(13, 37), { queries: 17 });
    expectTokens(growing, 3, range(0, 37));
    expectTokens(chunked, 4, range(16, 37), { queries: 21 });
    expect([chunked.canRewind(17), chunked.canRewind(16)]).toEqual([true, false]);
    expectTokens(concatenated, 5, range(0, 37));
    expectStates(list.layers[0], 6);
    expectTokens(list.layers[1].layers[0], 6, range(0, 37));
  });

  test('reads the batches of 0.32', async () => {
    using model = await load('0.32/batch.safetensors');
    expect(model.rowOffsets).toEqual([20, 18, 21]);
    [Infinity, 16, 8, 32].forEach((window, i) => {
      model.rowOffsets.forEach((end, row) => {
        expectTokens(model.layers[i], i, range(Math.max(0, end - window), end), { row });
      });
    });
  });

  test('dequantizes as MLX does, with 4 and 8 bits and with wide scales', async () => {
    using model = await load('0.32/quantized.safetensors');
    expect(model.layers).toMatchObject([
      { dtype: 'q4', scaleDtype: 'bf16', groupSize: 32 },
      { dtype: 'q8', scaleDtype: 'f32', groupSize: 32 },
    ]);
    json('0.32/quantized.json').forEach((planes, i) => {
      const contents = contentsOf(model.layers[i]);
      planes.forEach((wanted, plane) => {
        expect(maxError(contents[plane].slice(-wanted.length), wanted)).toBeLessThan(2e-6);
      });
    });
  });
});

/** A fixture with some of its header changed. */
function edited(name, edit) {
  const file = splitFile(readFileSync(fixture(`${name}.safetensors`)));
  edit(file);
  writeFileSync(scratch('edited'), joinFile(file));
  return scratch('edited');
}

const withMetadata = (name, changes) =>
  edited(name, ({ metadata }) => Object.assign(metadata, changes));

describe('loadMlxPromptCache', () => {
  const open = trackDevices();

  test("reads the fields of releases that also saved a ring's growth step", async () => {
    const path = edited('0.31/rotating-wrapped-keep4', ({ metadata }) => {
      ['4', '16', '256', '37', '13'].forEach((field, i) => (metadata[`0.0.${i}`] = field));
    });
    using model = (await loadMlxPromptCache(open('cpu'), path)).cache;
    expectTokens(model.layers[0], 0, [...range(0, 4), ...range(25, 37)]);
  });

  test('takes the offset from the caller when the file has none', async () => {
    const load = (name, offset) => loadMlxPromptCache(open('cpu'), fixture(name), { offset });
    using states = (await load('0.31/arrays.safetensors', 500)).cache;
    using chunked = (await load('0.31/chunked.safetensors', 20)).cache;
    expect([states.offset, chunked.offset]).toEqual([500, 20]);
    expectStates(states.layers[1], 1);
    expectTokens(chunked.layers[1], 1, range(16, 20));
  });

  test.each([
    [/layer 1 \(QuantizedKVCache\).*3 bits/, () => fixture('0.32/three-bits.safetensors')],
    [/layer 1 \(KVCache\) was never written/, () => fixture('0.32/never-written.safetensors')],
    [/layer 1 \(PoolingCache\)/, () => withMetadata('0.31/kv-f16', { '2.1': 'PoolingCache' })],
    [/layer 0.1 \(toString\)/, () => withMetadata('0.31/cache-list', { '0.0.0.1': 'toString' })],
    [
      /'1.[01]' has no place/,
      () => edited('0.31/kv-f16', ({ metadata }) => delete metadata['2.1']),
    ],
    [/layer 0 .*I32/, () => edited('0.31/arrays', ({ tensors }) => (tensors['0.1'].dtype = 'I32'))],
    [/layer 1 .*stands at/, () => withMetadata('0.31/rotating-wrapped-keep0', { '0.1.2': '38' })],
  ])('refuses by name what it cannot represent: %s', async (message, path) => {
    await expectRejection(loadMlxPromptCache(open('cpu'), path()), 'ERR_UNSUPPORTED', message);
  });

  test.each([
    [/idx of layer 0/, 'rotating-wrapped-keep4', { '0.0.3': '17' }],
    [/keep of layer 0/, 'rotating-wrapped-keep4', { '0.0.3': '2' }],
    [/maxSize of layer 1/, 'rotating-wrapped-keep4', { '0.1.1': '1e3' }],
    [/window/, 'rotating-wrapped-keep4', { '0.0.1': '4' }],
    [/tokens in row 0/, 'rotating-before-wrap', { '0.0.2': '5', '0.1.2': '5' }],
    [/tokens of layer 0/, 'quantized-8bit', { '0.0.0': '21', '0.1.0': '21' }],
    [/shape of tensor 0.0.1/, 'quantized-8bit', { '0.0.1': '32' }],
    [/fields of layer 0/, 'kv-f16', { '2.0': 'RotatingKVCache' }],
    [/no tensor '2.0'/, 'kv-f16', { '2.2': 'KVCache' }],
  ])('refuses fields that do not fit: %s', async (message, name, changes) => {
    const path = withMetadata(`0.31/${name}`, changes);
    await expectRejection(loadMlxPromptCache(open('cpu'), path), 'ERR_CORRUPT', message);
  });

  test.each(['0.31/mixed', '0.31/batch-rotating', '0.32/mixed', '0.32/batch'])(
    'gives a usable cache or a clear error, whatever digit of %s is changed',
    async (name) => {
      const device = open('cpu');
      const original = readFileSync(fixture(`${name}.safetensors`));
      const { tensors, data } = splitFile(original);
      const dataStart = original.length - data.length;
      const digits = range(8, dataStart).filter((at) => original[at] >= 48 && original[at] <= 57);
      const integers = Object.values(tensors)
        .filter(({ dtype }) => dtype === 'I32')
        .map(({ data_offsets: [start] }) => dataStart + start);
      const roll = makeRoll(5);
      for (let round = 0; round < 60; round++) {
        const bytes = Buffer.from(original);
        if (round % 2 && integers.length)
          bytes.writeInt32LE(pick(roll, range(-3, 40)), pick(roll, integers));
        else bytes[pick(roll, digits)] = pick(roll, range(48, 58));
        writeFileSync(scratch('changed'), bytes);
        const result = await loadMlxPromptCache(device, scratch('changed')).catch((error) => error);
        using cache = result.cache;
        if (cache) expect((await bytesOf(cache)).length).toBeGreaterThan(cache.byteLength);
        else expect(result.code).toMatch(/^ERR_(CORRUPT|UNSUPPORTED|INCOMPATIBLE)$/);
      }
    },
  );

  test.each([
    [/batch size/, [2 ** 40, 1, 0, 1]],
    [/heads/, [1, 2 ** 24, 0, 1]],
    [/2\^28 values/, [1, 2, 0, 2 ** 40]],
  ])('refuses sizes that no data backs: %s', async (message, shape) => {
    const tensor = { dtype: 'F16', shape, data_offsets: [0, 0] };
    const tensors = { '0.0': tensor, 0.1: tensor };
    writeFileSync(scratch('file'), joinFile({ metadata: { '2.0': 'KVCache' }, tensors }));
    await expectRejection(loadMlxPromptCache(open('cpu'), scratch('file')), 'ERR_CORRUPT', message);
  });

  test("points to the other loader for the other's files", async () => {
    const device = open('cpu');
    await saveCache(build(device, { kind: 'hidden', width: 1 }), scratch('ours'));
    const ours = loadMlxPromptCache(device, scratch('ours'));
    await expectRejection(ours, 'ERR_INCOMPATIBLE', /use loadCache/);
    for (const layout of ['0.31', '0.32']) {
      const theirs = loadCache(device, fixture(layout, 'mixed.safetensors'));
      await expectRejection(theirs, 'ERR_INCOMPATIBLE', /use loadMlxPromptCache/);
    }
  });
});
