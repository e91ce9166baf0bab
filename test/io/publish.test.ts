import { execFileSync, spawn } from 'node:child_process';
import { once } from 'node:events';
import * as fs from 'node:fs';

import { publishFile } from '../../lib/util/io/publish';
import { sweepTemporaryFiles, temporaryName } from '../../lib/util/io/temporary';
import { listing, useScratchDirectory } from '../support/scratch';

const scratch = useScratchDirectory();
const publishText = (path, text, options?) =>
  publishFile(path, (file) => file.writeFile(text), options);
const textOf = (name) => fs.readFileSync(scratch(name), 'utf8');

describe('publishFile', () => {
  test('shows the old file until the new one is whole', async () => {
    fs.writeFileSync(scratch('file'), 'old');
    const seenMeanwhile = await publishFile(scratch('file'), async (file) => {
      await file.writeFile('new');
      return textOf('file');
    });
    expect([seenMeanwhile, textOf('file'), listing(scratch())]).toEqual(['old', 'new', ['file']]);
  });

  test('names a full disk, keeps the old file and leaves nothing else', async () => {
    fs.writeFileSync(scratch('file'), 'old');
    const cause = Object.assign(new Error('no space'), { code: 'ENOSPC', syscall: 'write' });
    await expect(publishFile(scratch('file'), () => Promise.reject(cause))).rejects.toMatchObject({
      code: 'ERR_IO',
      message: `Cannot write '${scratch('file')}': the disk is full (ENOSPC)`,
      cause,
    });
    expect([textOf('file'), listing(scratch())]).toEqual(['old', ['file']]);
  });

  test('publishes nothing once aborted', async () => {
    const signal = AbortSignal.abort('stop');
    await expect(publishText(scratch('file'), 'new', { signal })).rejects.toBe('stop');
    expect(listing(scratch())).toEqual([]);
  });

  test('applies a mode, and keeps it when the file is replaced', async () => {
    await publishText(scratch('file'), 'old', { mode: 0o600 });
    await publishText(scratch('file'), 'new');
    expect(fs.statSync(scratch('file')).mode & 0o777).toBe(0o600);
  });

  test('writes through a symbolic link, dangling or not', async () => {
    fs.symlinkSync('file', scratch('link'));
    for (const text of ['first', 'second']) {
      await publishText(scratch('link'), text);
      expect(textOf('file')).toBe(text);
    }
    expect(fs.readlinkSync(scratch('link'))).toBe('file');
  });

  test('takes the longest name that the file system does', async () => {
    await publishText(scratch('n'.repeat(255)), 'text');
    expect(listing(scratch())).toEqual(['n'.repeat(255)]);
  });

  test.each([
    ['.', /it is a directory/],
    ['new/', /it names a directory/],
    ['missing/file', /no such file or directory/],
    ['pipe', /not a regular file/],
    ['loop', /form a loop/],
  ])('refuses to write %s', async (name, message) => {
    execFileSync('mkfifo', [scratch('pipe')]);
    fs.symlinkSync('loop', scratch('loop'));
    await expect(publishText(scratch(name), 'text')).rejects.toThrow(message);
    expect(listing(scratch())).toEqual(['loop', 'pipe']);
  });

  test('lets one of several concurrent writers win whole', async () => {
    const texts = [...'abcdefgh'].map((letter) => letter.repeat(100_000));
    await Promise.all(texts.map((text) => publishText(scratch('file'), text)));
    expect(texts).toContain(textOf('file'));
    expect(listing(scratch())).toEqual(['file']);
  });
});

describe('temporary files', () => {
  test('are kept while their writer runs, and swept once it is killed', async () => {
    const program = `
      require(${JSON.stringify(require.resolve('../../lib/util/io/publish'))}).publishFile(
        process.argv[1],
        () => new Promise(() => { console.log('writing'); process.stdin.resume(); }),
      );`;
    const writer = spawn(process.execPath, ['-r', 'tsx/cjs', '-e', program, scratch('never')]);
    try {
      await once(writer.stdout, 'data');
      await publishText(scratch('file'), 'text');
      expect(listing(scratch())).toEqual([expect.stringMatching(/\.tmp$/), 'file']);
    } finally {
      writer.kill('SIGKILL');
    }
    await once(writer, 'exit');
    await publishText(scratch('file'), 'text');
    expect(listing(scratch())).toEqual(['file']);
  });

  test('of another host are swept only when old, and other files never', async () => {
    const foreignName = () => temporaryName().replace(/kv-\w+-\d+/, 'kv-00000000-99999999');
    const [recent, old] = [foreignName(), foreignName()];
    for (const name of [recent, old, 'notes.tmp']) fs.writeFileSync(scratch(name), '');
    for (const name of [old, 'notes.tmp']) fs.utimesSync(scratch(name), 0, 0);
    await sweepTemporaryFiles(scratch());
    expect(listing(scratch())).toEqual([recent, 'notes.tmp']);
  });
});
