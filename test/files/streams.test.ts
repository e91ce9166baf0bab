// Streams in every state but the good one. Each call has to settle, and to give its pages back.

import { once } from 'node:events';
import { createReadStream, createWriteStream } from 'node:fs';
import { createServer, request } from 'node:http';
import { PassThrough, Readable, Writable } from 'node:stream';
import { buffer } from 'node:stream/consumers';
import { setImmediate } from 'node:timers/promises';
import { HiddenCache, loadCache, saveCache } from 'metal-kv';
import { bytesOf } from '../support/cache-files';
import { trackDevices } from '../support/devices';
import { expectRejection } from '../support/errors';
import { useScratchDirectory } from '../support/scratch';

const scratch = useScratchDirectory();
const open = trackDevices();

let device;
beforeEach(() => void (device = open('cpu')));

/** 6 MiB, which is several writes. */
function sample() {
  const cache = new HiddenCache(device, { width: 1024, dtype: 'f32' });
  cache.append(new Float32Array(1536 * 1024));
  return cache;
}

function save(stream, options?) {
  using cache = sample();
  return saveCache(cache, stream, options);
}

async function fileBytes() {
  using cache = sample();
  return await bytesOf(cache);
}

const quiet = (stream) => stream.on('error', () => {});
const sink = (options?) => new Writable({ write: (_, __, done) => done(), ...options });
const broken = (stream) => quiet(stream).destroy(new Error('broken'));

/** Takes writes and never finishes one. `full` resolves when it has more than it wants. */
function clogged(options?) {
  const stream = sink({ write() {}, ...options });
  const full = async () => {
    while (!stream.writableNeedDrain) await setImmediate();
  };
  return { stream, full };
}

describe('saveCache', () => {
  describe.each([
    ['closes', {}],
    ['stays open', { autoDestroy: false }],
    ['closes silently', { emitClose: false }],
  ])('refuses a stream that %s, when it has been', (_, options) => {
    test.each([
      ['ended', /ended/, (stream) => stream.end()],
      ['destroyed', /destroyed|close/, (stream) => stream.destroy()],
      ['broken', /broken/, broken],
    ])('%s', async (_, message, spoil) => {
      await expectRejection(save(spoil(sink(options))), 'ERR_IO', message);
      const earlier = spoil(sink(options));
      await setImmediate();
      await expectRejection(save(earlier), 'ERR_IO', message);
    });
  });

  test('leaves the first file whole when a stream is used twice', async () => {
    const stream = createWriteStream(scratch('file'));
    await save(stream);
    await expectRejection(save(stream), 'ERR_IO', /ended/);

    const flushing = new PassThrough().end(await fileBytes());
    await expectRejection(save(flushing), 'ERR_IO', /ended/);
    for (const source of [scratch('file'), flushing]) {
      using cache = (await loadCache(device, source)).cache;
      expect(cache.offset).toBe(1536);
    }
  });

  test.each([
    [/close/, (stream) => stream.destroy()],
    [/broken/, broken],
    [/ended/, (stream) => stream.end().resume()],
  ])('stops waiting for a full stream: %s', async (message, spoil) => {
    const stream = new PassThrough();
    const saving = save(stream);
    while (!stream.writableNeedDrain) await setImmediate();
    spoil(stream);
    await expectRejection(saving, 'ERR_IO', message);
  });

  test.each([{}, { emitClose: false }, { destroy() {} }])(
    'is stopped by its signal when a stream never drains: %o',
    async (options) => {
      const [{ stream, full }, controller] = [clogged(options), new AbortController()];
      const saving = save(stream, { signal: controller.signal });
      await full();
      controller.abort('enough');
      await expect(saving).rejects.toBe('enough');
      expect(stream.destroyed).toBe(true);
    },
  );

  test('is stopped by its signal when a stream never finishes, and fails if that fails', async () => {
    const controller = new AbortController();
    const endless = sink({ final: () => controller.abort('enough') });
    await expect(save(endless, { signal: controller.signal })).rejects.toBe('enough');
    expect(endless.destroyed).toBe(true);
    const failing = sink({ final: (done) => done(new Error('no room')) });
    await expectRejection(save(failing), 'ERR_IO', /no room/);
    await expectRejection(save(createWriteStream(scratch('no', 'file'))), 'ERR_IO', /ENOENT/);
  });

  test('answers an HTTP request, and stops when the client has gone', async () => {
    const socketPath = scratch('http');
    const server = createServer().listen(socketPath);
    const ask = async () => {
      const client = quiet(request({ socketPath, agent: false }).end());
      const [, response] = await once(server, 'request');
      return { client, response };
    };
    try {
      const patient = await ask();
      const body = once(patient.client, 'response').then(([reply]) => buffer(reply));
      await save(patient.response);
      expect((await body).equals(await fileBytes())).toBe(true);

      const early = await ask();
      early.client.destroy();
      await once(early.response, 'close');
      await expectRejection(save(early.response), 'ERR_IO');

      const late = await ask();
      late.client.on('response', () => late.client.destroy());
      await expectRejection(save(late.response), 'ERR_IO');
    } finally {
      server.close();
    }
  });
});

describe('loadCache', () => {
  describe.each([{}, { autoDestroy: false }, { emitClose: false }])('with %o', (options) => {
    test.each([
      ['ERR_CORRUPT', /empty/, (stream) => stream.end().resume()],
      ['ERR_IO', /close/, (stream) => stream.destroy()],
      ['ERR_IO', /broken/, broken],
    ])('refuses a stream that is over: %s %s', async (code, message, spoil) => {
      const load = (stream) => expectRejection(loadCache(device, stream), code, message);
      await load(spoil(new PassThrough(options)));
      const earlier = spoil(new PassThrough(options));
      await setImmediate();
      await load(earlier);
    });

    test.each([0, 0.5, 1])('is stopped by its signal at a stall after %d of it', async (share) => {
      const [bytes, controller] = [await fileBytes(), new AbortController()];
      const stream = new Readable({ ...options, read() {} });
      stream.push(bytes.subarray(0, bytes.length * share));
      const loading = loadCache(device, stream, { signal: controller.signal });
      do await setImmediate();
      while (stream.readableLength > 0);
      controller.abort('enough');
      await expect(loading).rejects.toBe('enough');
      expect(stream.destroyed).toBe(true);
    });
  });

  test('names a file that its stream cannot open, and a stream that closes part of the way', async () => {
    await expectRejection(loadCache(device, createReadStream(scratch('no'))), 'ERR_IO', /ENOENT/);
    const stream = new PassThrough();
    stream.write((await fileBytes()).subarray(0, 2 ** 22), () => stream.destroy());
    await expectRejection(loadCache(device, stream), 'ERR_IO', /close/);
  });
});
