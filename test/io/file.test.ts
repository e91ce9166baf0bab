import { execFileSync } from 'node:child_process';
import * as fs from 'node:fs';
import { open } from 'node:fs/promises';
import { pathToFileURL } from 'node:url';

import { filePath, InputFile, withInputFile, writeFully } from '../../lib/util/io/file';
import { useScratchDirectory } from '../support/scratch';

const scratch = useScratchDirectory();

test('writes and reads at positions past 4 GiB', async () => {
  const position = 2 ** 32 + 5;
  const handle = await open(scratch('sparse'), 'w');
  await writeFully(handle, Buffer.from('text'), position).finally(() => handle.close());
  await withInputFile(scratch('sparse'), async (file) => {
    const bytes = Buffer.alloc(4);
    await file.readInto(bytes, position);
    expect([file.size, bytes.toString()]).toEqual([position + 4, 'text']);
    await expect(file.readInto(bytes, position + 1)).rejects.toThrow(/it ends before byte/);
  });
});

test('continues after a short write', async () => {
  const written = [];
  const oneByteAtATime = {
    write: async (bytes, offset, _length, position) => {
      written[position] = bytes[offset];
      return { bytesWritten: 1 };
    },
  };
  await writeFully(oneByteAtATime, Uint8Array.of(7, 8, 9), 0);
  expect(written).toEqual([7, 8, 9]);
});

test.each([
  ['missing', /no such file or directory \(ENOENT\)/],
  ['.', /it is a directory/],
  ['pipe', /not a regular file/],
])('refuses to read %s', async (name, message) => {
  execFileSync('mkfifo', [scratch('pipe')]);
  await expect(InputFile.open(scratch(name))).rejects.toMatchObject({
    code: 'ERR_IO',
    message: expect.stringMatching(message),
  });
});

test('notices a write to an open file', async () => {
  fs.writeFileSync(scratch('file'), 'old');
  fs.utimesSync(scratch('file'), 0, 0);
  await withInputFile(scratch('file'), async (file) => {
    await file.requireUnchanged();
    fs.writeFileSync(scratch('file'), 'new');
    await expect(file.requireUnchanged()).rejects.toThrow(/changed while it was being read/);
  });
});

test('a path is a string or a file URL', () => {
  expect(filePath('path', pathToFileURL('/a b'))).toBe('/a b');
  for (const value of ['', 'a\0b', 3, null, undefined, {}, new URL('data:,text')]) {
    expect(() => filePath('path', value)).toThrow(/Expected a file path for path/);
  }
});
