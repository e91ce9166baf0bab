import { mkdirSync, readdirSync, readFileSync, writeFileSync } from 'node:fs';
import { PassThrough, Readable, Writable } from 'node:stream';
import { setImmediate } from 'node:timers/promises';
import { loadCache, saveCache } from 'metal-kv';
import { withBitFlipped } from '../support/bytes';
import { bytesOf, resealed, splitFile, streamOf, withHeader } from '../support/cache-files';
import { BACKENDS, trackDevices } from '../support/devices';
import { expectRejection } from '../support/errors';
import { build, feed, randomly } from '../support/plans';
import { seeded } from '../support/random';
import { useScratchDirectory } from '../support/scratch';

const scratch = useScratchDirectory();
const open = trackDevices();

const kv = { kind: 'kv', kvHeads: 1, headDim: 2 };
const ring = { ...kv, window: 3 };
const nested = (layer, depth) => (depth === 0 ? layer : [nested(layer, depth - 1)]);

function filled(device, plan, tokens = 5) {
  const cache = build(device, plan);
  feed(cache, tokens, randomly(seeded(1)));
  return cache;
}

async function sample(plan = [kv, kv, ring, kv], tokens = 5) {
  using cache = filled(open('cpu'), plan, tokens);
  return await bytesOf(cache);
}

/** Checks that those bytes are refused as a file and as a stream, and that nothing is allocated. */
async function expectRefused(bytes, code, message) {
  const device = open('cpu');
  const before = device.memory().reservedBytes;
  writeFileSync(scratch('file'), bytes);
  await expectRejection(loadCache(device, scratch('file')), code, message);
  await expectRejection(loadCache(device, streamOf(bytes)), code, message);
  expect(device.memory().reservedBytes - before).toBeLessThanOrEqual(2 ** 22);
}

describe('loadCache', () => {
  test('names the damaged layer, and keeps nothing of the others', async () => {
    const file = await sample();
    const { tensors, data } = splitFile(file);
    file[file.length - data.length + tensors['layers.2.values'].data_offsets[0]] ^= 1;
    await expectRefused(file, 'ERR_CORRUPT', /layers\.2\.values is damaged/);
  });

  test('refuses a flipped bit anywhere', async () => {
    const [device, file] = [open('cpu'), await sample(ring)];
    for (let at = 0; at < file.length; at++) {
      for (const bit of [at % 8, (at + 3) % 8]) {
        const damaged = withBitFlipped(file, at, bit);
        const error = await loadCache(device, streamOf(damaged)).catch((thrown) => thrown);
        expect(error.message).toMatch(/damaged|cut short|header is not valid/);
      }
    }
  });

  test('refuses a file that is cut anywhere, or that goes on', async () => {
    const [device, file] = [open('cpu'), await sample(ring)];
    for (let length = 1; length < file.length; length++) {
      const loading = loadCache(device, streamOf(file.subarray(0, length)));
      await expectRejection(loading, 'ERR_CORRUPT', /cut short/);
    }
    await expectRefused(file.subarray(0, -1), 'ERR_CORRUPT', /cut short/);
    await expectRefused(Buffer.concat([file, Buffer.alloc(1)]), 'ERR_CORRUPT', /too long/);
    await expectRefused(Buffer.alloc(0), 'ERR_CORRUPT', /empty/);
  });

  test('refuses a newer version, a newer kind of layer, and other types of file', async () => {
    const file = await sample();
    const newer = resealed(file, (_, { metadata }) => (metadata['metal-kv.version'] = '3'));
    await expectRefused(newer, 'ERR_UNSUPPORTED', /version 3.*newer metal-kv$/);
    const unknown = resealed(file, ({ layers }) => (layers[1].kind = 'constructor'));
    await expectRefused(unknown, 'ERR_UNSUPPORTED', /kind 'constructor'/);
    await expectRefused(Buffer.from('GGUF and much more'), 'ERR_CORRUPT', /not a safetensors file/);
    await expectRefused(withHeader('{}'), 'ERR_INCOMPATIBLE', /saveCache did not write it/);
  });

  const tensor = (fields) =>
    withHeader(JSON.stringify({ a: { dtype: 'U8', shape: [1], data_offsets: [0, 1], ...fields } }));

  test.each([
    [/limit is 4194304/, Buffer.from([255, 255, 255, 255, 0, 0, 0, 0, 123])],
    [/Expected JSON/, withHeader(`{"a":${'['.repeat(100_000)}`)],
    [/Expected an object for tensor/, withHeader(`{"a":${'['.repeat(1e5)}${']'.repeat(1e5)}}`)],
    [/string for each value/, withHeader('{"__metadata__":{"a":1}}')],
    [/dtype of tensor 'a'/, tensor({ dtype: 'toString' })],
    [/shape of tensor 'a'/, tensor({ shape: [-1, -1] })],
    [/at most 16 integers/, tensor({ shape: Array(17).fill(1) })],
    [/size of tensor 'a'/, tensor({ shape: [2 ** 50, 2 ** 50] })],
    [/start of tensor 'a'/, tensor({ data_offsets: [2 ** 40, 2 ** 40 + 1] })],
  ])('refuses a malformed container: %s', async (message, bytes) => {
    await expectRefused(bytes, 'ERR_CORRUPT', message);
  });

  test.each([
    [/tensor 1/, (manifest) => (manifest.layers[0].options.kvHeads = 2 ** 20)],
    [/2\^28 values/, (manifest) => (manifest.layers[0].options.kvHeads = 2 ** 40)],
    [/Unknown option 'extra'/, (manifest) => (manifest.layers[0].options.extra = 1)],
    [/lengths/, (manifest) => (manifest.lengths = [2 ** 31])],
    [/65536 positions/, (manifest) => (manifest.lengths = Array(70_000).fill(0))],
    [/batch size times/, (manifest) => (manifest.lengths = Array(65_536).fill(0))],
    [/oldest/, (manifest) => (manifest.layers[2].oldest = [6])],
    [/oldest/, (manifest) => (manifest.layers[0].oldest = [1])],
    [/oldest/, (manifest) => delete manifest.layers[2].oldest],
    [/bound of 4/, (manifest) => (manifest.layers[0].bound = 4)],
    [/contiguous/, (manifest) => (manifest.layers[0].options.contiguous = true)],
    [/16 levels/, (manifest) => (manifest.layers = nested(manifest.layers, 16))],
    [/at most 4096/, (manifest) => (manifest.layers = Array(4097).fill(manifest.layers[0]))],
    [/at least one layer/, (manifest) => manifest.layers.push([])],
    [/tensor 7/, (manifest) => manifest.layers.pop()],
  ])('refuses a header that is sealed but false: %s', async (message, edit) => {
    await expectRefused(resealed(await sample(), edit), 'ERR_CORRUPT', message);
  });

  test('takes memory only as the bytes of a stream arrive', async () => {
    const tokens = 2 ** 20;
    const claim = resealed(await sample({ kind: 'hidden', width: 64 }), (manifest, { tensors }) => {
      const end = 4 + tokens * 256;
      manifest.lengths = [tokens];
      tensors['layers.0.hidden'] = { dtype: 'F32', shape: [tokens, 1, 64], data_offsets: [4, end] };
      tensors['checksums.layers'].data_offsets = [end, end + 4];
    });
    await expectRefused(claim, 'ERR_CORRUPT', /cut short/);
  });

  test('gives back its memory when the file does not fit', async () => {
    const file = await sample([kv, { kind: 'hidden', width: 1024 }], 600);
    const device = open('cpu', { memoryLimit: 2 ** 21 });
    await expectRejection(loadCache(device, streamOf(file)), 'ERR_OUT_OF_MEMORY');
  });

  test('names a missing file, a directory, a failing stream and a stream of text', async () => {
    const device = open('cpu');
    await expectRejection(loadCache(device, scratch('absent')), 'ERR_IO', /no such file/);
    await expectRejection(loadCache(device, scratch()), 'ERR_IO', /is a directory/);
    await expectRejection(loadCache(device, Readable.from(['text'])), 'ERR_INVALID_ARGUMENT');
    await expectRejection(loadCache(device, Buffer.alloc(9)), 'ERR_INVALID_ARGUMENT', /source/);
    const [stream, cause] = [new PassThrough(), new Error('connection reset')];
    stream.write((await sample()).subarray(0, -30));
    setTimeout(() => stream.destroy(cause), 10);
    const error = await expectRejection(loadCache(device, stream), 'ERR_IO', /connection reset/);
    expect(error.cause).toBe(cause);
  });

  test.each(['the signal is aborted', 'the device is disposed'])('stops when %s', async (event) => {
    const [device, file, stream] = [open('cpu'), await sample(), new PassThrough()];
    const controller = new AbortController();
    stream.write(file.subarray(0, -40));
    const loading = loadCache(device, stream, { signal: controller.signal });
    await new Promise((resolve) => setTimeout(resolve, 10));
    if (event.includes('signal')) {
      controller.abort('enough');
      await expect(loading).rejects.toBe('enough');
    } else {
      device.dispose();
      stream.end(file.subarray(-40));
      await expectRejection(loading, 'ERR_DISPOSED');
    }
    expect(stream.destroyed).toBe(true);
  });

  test.each(BACKENDS)('stops when its device is disposed at any turn (%s)', async (backend) => {
    writeFileSync(scratch('file'), await sample({ kind: 'hidden', width: 1024 }, 3000));
    for (let turns = 1, loaded = false; !loaded; turns *= 2) {
      const device = open(backend);
      const outcome = loadCache(device, scratch('file')).catch((error) => error);
      for (let turn = 0; turn < turns; turn++) await setImmediate();
      device.dispose();
      const { cache, code } = await outcome;
      loaded = cache !== undefined;
      expect(loaded ? cache.disposed : code).toBe(loaded ? true : 'ERR_DISPOSED');
    }
  });
});

describe('saveCache', () => {
  test.each([
    [/speculative round/, (model) => model.specRoundBegin()],
    [/padded prefill/, (model) => model.preparePrefill({ lengths: [1] })],
    [/layer 1 at \[6\]/, (model) => feed(model.layers[1], 1, randomly(seeded(1)))],
  ])('refuses a cache in the middle of something: %s', async (message, begin) => {
    using model = filled(open('cpu'), [kv, ring]);
    begin(model);
    await expectRejection(saveCache(model, scratch('file')), 'ERR_STATE', message);
    expect(readdirSync(scratch())).toEqual([]);
  });

  test.each([
    ['ERR_INVALID_ARGUMENT', /metadata\['n'\]/, { metadata: { n: 1 } }],
    ['ERR_INVALID_ARGUMENT', /plain object/, { metadata: new Map([['a', 'b']]) }],
    ['ERR_INVALID_ARGUMENT', /Unicode/, { metadata: { half: '\ud800' } }],
    ['ERR_INVALID_ARGUMENT', /Unknown option/, { metdata: {} }],
    ['ERR_INVALID_ARGUMENT', /AbortSignal/, { signal: true }],
    ['ERR_OUT_OF_RANGE', /at most 4194304/, { metadata: { big: 'x'.repeat(2 ** 22) } }],
  ])('refuses bad options: %s %s', async (code, message, options) => {
    using cache = filled(open('cpu'), kv);
    await expectRejection(saveCache(cache, scratch('file'), options), code, message);
  });

  test('refuses a cache that no loader would take', async () => {
    const device = open('cpu');
    for (const plan of [Array(4097).fill(kv), nested(kv, 17)]) {
      await expectRejection(saveCache(build(device, plan), scratch('file')), 'ERR_OUT_OF_RANGE');
    }
  });

  test('names a missing directory, a directory in the way, and a failing stream', async () => {
    using cache = filled(open('cpu'), kv);
    mkdirSync(scratch('taken'));
    await expectRejection(saveCache(cache, scratch('no', 'file')), 'ERR_IO', /no such file/);
    await expectRejection(saveCache(cache, scratch('taken')), 'ERR_IO', /is a directory/);
    const failing = new Writable({ write: (_, __, done) => done(new Error('broken pipe')) });
    await expectRejection(saveCache(cache, failing), 'ERR_IO', /broken pipe/);
    await expectRejection(saveCache(cache, new PassThrough().destroy()), 'ERR_IO');
  });

  test.each(['aborted', 'without its device'])('leaves the old file when %s', async (event) => {
    const [device, controller] = [open('cpu'), new AbortController()];
    using cache = filled(device, kv);
    writeFileSync(scratch('file'), 'old');
    const saving = saveCache(cache, scratch('file'), { signal: controller.signal });
    if (event === 'aborted') controller.abort({ code: 'enough' });
    else device.dispose();
    const code = event === 'aborted' ? 'enough' : 'ERR_DISPOSED';
    await expect(saving).rejects.toMatchObject({ code });
    expect(readdirSync(scratch())).toEqual(['file']);
    expect(readFileSync(scratch('file'), 'utf8')).toBe('old');
  });

  test('lets go of its pages when it is aborted behind a stream that takes nothing', async () => {
    using cache = filled(open('cpu'), { kind: 'hidden', width: 1024 }, 1500);
    const saving = saveCache(cache, new PassThrough(), { signal: AbortSignal.timeout(20) });
    await expect(saving).rejects.toMatchObject({ name: 'TimeoutError' });
  });
});
