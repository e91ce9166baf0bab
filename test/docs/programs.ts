// Runs and compiles the programs of the docs, in a folder in which the package is installed.

import { join } from 'node:path';
import { ROOT } from '../../scripts/run';
import { runNode } from '../support/processes';

/** Runs Node, and gives its output. A failure shows all that it printed. */
export function expectToRun(cwd, args, variables = {}) {
  const env = { ...process.env, FORCE_COLOR: '0', ...variables };
  const { status, stdout, stderr } = runNode(args, { cwd, env, timeout: 200_000 });
  if (status !== 0) throw new Error(`It ended with ${status}\n${stdout}${stderr}`);
  return stdout;
}

/** Runs tsc as a strict user would. */
export function compile(cwd, args) {
  expectToRun(cwd, [
    require.resolve('typescript/bin/tsc'),
    ...['--pretty', 'false', '--strict', '--module', 'nodenext', '--target', 'es2022'],
    ...['--types', 'node', '--typeRoots', join(ROOT, 'node_modules/@types')],
    ...args,
  ]);
}
