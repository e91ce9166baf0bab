import { execFile } from 'node:child_process';
import { join } from 'node:path';
import { promisify } from 'node:util';
import { environmentFor } from '../support/devices';

export const programPath = (name) => join(__dirname, 'programs', `${name}.js`);

/** What a program prints, as JSON. With `fileBlocks`, no file that it writes can be larger. */
export async function outputOf(name, argument, { backend = 'cpu', fileBlocks = 'unlimited' } = {}) {
  const command = [process.execPath, programPath(name), argument];
  const shell = ['-c', `ulimit -f ${fileBlocks}; exec "$@"`, 'sh', ...command];
  const env = environmentFor(backend);
  const { stdout, stderr } = await promisify(execFile)('sh', shell, { env });
  expect(stderr).toBe('');
  return JSON.parse(stdout);
}

/** Runs programs/serve.js. */
export const serve = (request, options?) => outputOf('serve', JSON.stringify(request), options);
