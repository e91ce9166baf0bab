import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { join } from 'node:path';
import { environmentFor } from '../support/devices';

/** Runs one of `programs/` against the built package. It has to exit by itself, and cleanly. */
export async function runProgram(name, backend, ...args) {
  const program = join(__dirname, 'programs', `${name}.js`);
  const child = spawn(process.execPath, ['--expose-gc', program, ...args.map(String)], {
    env: environmentFor(backend),
    timeout: 500_000,
  });
  const [stdout, stderr, [code, signal]] = await Promise.all([
    child.stdout.toArray(),
    child.stderr.toArray(),
    once(child, 'exit'),
  ]);
  expect({ code, signal, stderr: stderr.join('') }).toEqual({ code: 0, signal: null, stderr: '' });
  return JSON.parse(stdout.join(''));
}
