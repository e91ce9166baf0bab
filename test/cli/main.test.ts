import { version } from '../../package.json';
import { formatBytes } from '../../lib/cli/format';
import { withProgress } from '../../lib/cli/progress';
import { sizeOption } from '../../lib/cli/values';
import { metalKv } from './run';

test('prints its version', () => {
  expect(metalKv(['--version'])).toEqual({ status: 0, stdout: `${version}\n`, stderr: '' });
});

test.each([
  ['--help', /inspect .*\n +share .*\n +unshare /],
  ['share --help', /^Usage: metal-kv share PARENT CHILD -o DELTA[^]*--min-saved SIZE/],
  ['help unshare', /^Usage: metal-kv unshare PARENT DELTA -o STATE/],
])('%s prints help', (line, help) => {
  const stdout = expect.stringMatching(help);
  expect(metalKv(line.split(' '))).toEqual({ status: 0, stdout, stderr: '' });
});

test.each([
  [[], /^Usage: metal-kv COMMAND/],
  [['constructor'], /Unknown command 'constructor'\nSee 'metal-kv --help'/],
  [['share', 'a'], /Missing CHILD, -o DELTA\nSee 'metal-kv share --help'/],
  [['inspect', 'a', 'b'], /Unexpected argument 'b'/],
  [['inspect', 'a', '--jsno'], /Unknown option '--jsno'\n/],
  [['unshare', 'a', 'b', '-o', 'c', '--parent-id', 'one'], /for --parent-id, received 'one'/],
])('%j is wrong usage', (args, message) => {
  expect(metalKv(args)).toEqual({ status: 2, stdout: '', stderr: expect.stringMatching(message) });
});

test('reads and writes sizes', () => {
  const size = (text) => sizeOption({ size: text }, 'size');
  expect(['0', '12B', '1.5GB', '16MiB', '2k'].map(size)).toEqual([0, 12, 1.5e9, 2 ** 24, 2048]);
  for (const text of ['', '-1', 'MiB', '1e3', '99999TB'])
    expect(() => size(text)).toThrow(/a size/);
  expect([1, 1023, 1536, 2 ** 20 - 1, 5 * 2 ** 30].map(formatBytes)).toEqual([
    '1 byte',
    '1,023 bytes',
    '1.5 KiB',
    '1.0 MiB',
    '5.0 GiB',
  ]);
});

test('on a terminal, progress is drawn when it changes and erased after a failure', async () => {
  const written = [];
  const terminal = { isTTY: true, write: (text) => written.push(text) };
  jest.spyOn(process, 'stderr', 'get').mockReturnValue(terminal);
  jest.replaceProperty(process, 'env', { TERM: 'xterm' });
  const work = withProgress('Working', async (onProgress) => {
    [0.5, 0.501].forEach((fraction) => onProgress(fraction));
    throw new Error('failed');
  });
  await expect(work.finally(() => jest.restoreAllMocks())).rejects.toThrow('failed');
  expect(written).toEqual(['\r\x1b[KWorking [############------------] 50%', '\r\x1b[K']);
});
