import { spawn } from 'node:child_process';
import { once } from 'node:events';
import * as fs from 'node:fs';

import { inspectState } from 'metal-kv/llama';

import { fixture } from '../llama/helpers';
import { expectSameBytes } from '../support/bytes';
import { fixturePath } from '../support/fixtures';
import { listing, useScratchDirectory } from '../support/scratch';
import { COMMAND, metalKv, NO_ADDON } from './run';

const scratch = useScratchDirectory();

const run = (line) => metalKv(line.split(' '), { cwd: scratch(), env: NO_ADDON });

beforeEach(() => {
  for (const role of ['parent', 'child']) {
    fs.copyFileSync(fixturePath(`llama/b9222-nofa-f16-${role}.bin`), scratch(role));
  }
});

test('a state survives share and unshare', () => {
  expect(run('share parent child -o delta --parent-id 0xffffffffffffffff')).toEqual({
    status: 0,
    stdout:
      'Wrote delta: 76.8 KiB in place of 229.8 KiB, which saves 153.0 KiB (66%).\n' +
      'Keep parent: the delta cannot be restored without it.\n',
    stderr: '',
  });
  expect(run('inspect delta').stdout).toMatch(/Parent +id 18446744073709551615, 156,900 bytes/);
  expect(JSON.parse(run('inspect delta --json').stdout).parentId).toBe('18446744073709551615');

  expect(run('unshare child delta -o restored')).toEqual({
    status: 1,
    stdout: '',
    stderr: expect.stringMatching(/^metal-kv: The delta was made from another parent/),
  });
  expect(JSON.parse(run('unshare parent delta -o restored --json').stdout)).toMatchObject({
    sharedBytes: 153_600,
  });
  expectSameBytes(fs.readFileSync(scratch('restored')), fixture('b9222-nofa-f16-child.bin'));
});

test('inspect describes a state in words, or as JSON', () => {
  expect(run('inspect child').stdout).toBe(`\
child: llama.cpp sequence state
  Size      229.8 KiB (keys and values: 225.0 KiB)
  Header    file, version 2, 300 tokens
  Cache 0   300 cells at positions 0 to 299
    Keys    3 layers of f16, 128 bytes a row
    Values  3 layers of f16, 128 bytes a row, transposed
`);
  const described = inspectState(fixture('b9222-nofa-f16-child.bin'));
  expect(JSON.parse(run('inspect --json child').stdout)).toEqual(described);
});

test.each([
  ['share parent child -o delta --min-saved 1MiB', 3, /it would save 156\d+ bytes/],
  ['share parent notes -o delta', 1, /the child is not a llama\.cpp state: it is empty/],
  ['share parent child -o ./child', 1, /would overwrite the input 'child'/],
  ['share missing child -o delta', 1, /Cannot read 'missing': no such file/],
  ['unshare parent child -o restored', 1, /Not a delta/],
  ['inspect notes', 1, /notes: .*it is empty/],
])('%s exits with %i, says why in one line, and writes nothing', (line, status, message) => {
  fs.writeFileSync(scratch('notes'), '');
  const result = run(line);
  expect(result).toEqual({ status, stdout: '', stderr: expect.stringMatching(message) });
  expect(result.stderr).toMatch(/^metal-kv: .*\n$/);
  expect(listing(scratch())).toEqual(['child', 'notes', 'parent']);
});

test.each(['SIGINT', 'SIGTERM'])('%s ends it and leaves no file', async (signal) => {
  // A sparse tail, which would take far longer to copy than the signal takes to arrive.
  fs.truncateSync(scratch('child'), 2 ** 31);
  const watcher = fs.watch(scratch());
  const args = [...COMMAND, 'share', 'parent', 'child', '-o', 'delta'];
  const command = spawn(process.execPath, args, { cwd: scratch() });
  watcher.on('change', (_, name) => {
    if (!name?.endsWith('.tmp')) return;
    watcher.close();
    command.kill(signal);
  });
  const exit = await once(command, 'exit').finally(() => watcher.close());
  expect(exit).toEqual([null, signal]);
  expect(listing(scratch())).toEqual(['child', 'parent']);
});
