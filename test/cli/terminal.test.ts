// Text from files and arguments reaches the terminal as text.

import { writeFileSync } from 'node:fs';
import { DiskStore, KVCache, loadCache, saveCache } from 'metal-kv';
import { printable } from '../../lib/util/printable';
import { withHeader } from '../support/cache-files';
import { trackDevices } from '../support/devices';
import { expectError, expectRejection } from '../support/errors';
import { run } from '../support/lists';
import { useScratchDirectory } from '../support/scratch';
import { MapStore, MODELS, restarting } from '../support/stores';
import { metalKv } from './run';

const scratch = useScratchDirectory();
const open = trackDevices();

const STEERING = '\x1b[2J\x07\r\x9b31m\u202e';
const ESCAPED = '\\u001b[2J\\u0007\\u000d\\u009b31m\\u202e';

/** Runs the command, checks that it printed only ASCII text, and gives that. */
function printed(...args) {
  const { stdout, stderr } = metalKv(args);
  expect(stdout + stderr).toMatch(/^[\n -~]+$/);
  return stdout + stderr;
}

test('only what steers a terminal is escaped', () => {
  expect(printable(`a${STEERING}\0\x7f`)).toBe(`a${ESCAPED}\\u0000\\u007f`);
  const ordinary = 'é 模型 שלום 👩‍💻 \\ "\n';
  expect(printable(ordinary)).toBe(ordinary);
});

test('in the name and the metadata of a file, and its JSON means the same', async () => {
  using cache = new KVCache(open('cpu'), { kvHeads: 1, headDim: 1 });
  const [path, metadata] = [scratch(STEERING), { [STEERING]: `\\${STEERING}` }];
  await saveCache(cache, path, { metadata });
  expect(printed('inspect', path)).toContain(`${ESCAPED}: metal-kv cache`);
  expect(JSON.parse(printed('inspect', path, '--json')).metadata).toEqual(metadata);
});

test("in errors about a file's contents", () => {
  const tensor = { dtype: 'F32', shape: [1], data_offsets: [0, 4] };
  const header = { __metadata__: { '0.0': '', '2.0': STEERING }, '0.0': tensor };
  writeFileSync(scratch('mlx'), withHeader(JSON.stringify(header), Buffer.alloc(4)));
  expect(printed('inspect', scratch('mlx'))).toContain(ESCAPED);
  writeFileSync(scratch('config.json'), `{"a":${STEERING}}`);
  expect(printed('plan', scratch())).toContain('\\u001b');
});

test('in errors about the command line', () => {
  expect(printed(STEERING)).toContain(`Unknown command '${ESCAPED}'`);
  expect(printed('plan', 'a', '--batch', STEERING)).toContain(ESCAPED);
});

test("in the library's errors, and in those of a store", async () => {
  const device = open('cpu');
  const errors = [
    await expectRejection(loadCache(device, scratch(STEERING)), 'ERR_IO'),
    expectError(() => new DiskStore({ [STEERING]: 1 }), 'ERR_INVALID_ARGUMENT'),
  ];
  for (const { message } of errors) expect(message).toContain(ESCAPED);
  const store = Object.assign(new MapStore(), { has: () => Promise.reject(new Error(STEERING)) });
  expect((await restarting(device, MODELS.full, store).restore(run(0, 9))).lastError).toBe(ESCAPED);
});
