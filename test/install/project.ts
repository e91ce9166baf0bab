// Folders outside the checkout, in which commands run as they would for a user.

import { spawnSync } from 'node:child_process';
import * as fs from 'node:fs';
import { tmpdir } from 'node:os';
import { delimiter, dirname, join } from 'node:path';
import { ROOT } from '../../scripts/run';

/** Its name has what breaks unquoted paths in make and in the shell. */
const WORK = fs.realpathSync(fs.mkdtempSync(join(tmpdir(), "metal-kv user's (test) ")));

export const removeProjects = () => fs.rmSync(WORK, { recursive: true, force: true });

const TOOLS = join(WORK, 'tools/node_modules/.bin');

/** Without what `npm run` and the tests have added, such as the checkout's own node-gyp. */
function userEnvironment() {
  const isOurs = (name) =>
    /^(npm_|METAL_KV_|JEST_|NODE_PATH$)/.test(name) && !/_(registry|userconfig|cache)$/.test(name);
  const folders = process.env.PATH.split(delimiter);
  return {
    ...Object.fromEntries(Object.entries(process.env).filter(([name]) => !isOurs(name))),
    PATH: [TOOLS, ...folders.filter((folder) => !folder.includes('node_modules'))].join(delimiter),
    npm_config_prefer_offline: 'true',
    npm_config_audit: 'false',
    npm_config_fund: 'false',
    // The other package managers keep their stores here, and not in the home folder.
    pnpm_config_store_dir: join(WORK, 'stores/pnpm'),
    YARN_GLOBAL_FOLDER: join(WORK, 'stores/yarn'),
    BUN_INSTALL_CACHE_DIR: join(WORK, 'stores/bun'),
    YARN_ENABLE_TELEMETRY: '0',
    DO_NOT_TRACK: '1',
  };
}

export class Project {
  constructor(name) {
    this.folder = join(WORK, name);
    this.write('package.json', JSON.stringify({ private: true }));
  }

  path(...names) {
    return join(this.folder, ...names);
  }

  has(...names) {
    return fs.existsSync(this.path(...names));
  }

  write(name, contents) {
    fs.mkdirSync(dirname(this.path(name)), { recursive: true });
    fs.writeFileSync(this.path(name), contents);
  }

  /** Gives the exit code, and all that the command printed. */
  attempt([command, ...args], variables = {}) {
    const env = { ...userEnvironment(), ...variables };
    const options = { cwd: this.folder, env, encoding: 'utf8', timeout: 900_000 } as const;
    const { status, stdout, stderr, error } = spawnSync(command, args, options);
    if (error) throw error;
    return { status, stdout, output: stdout + stderr };
  }

  /** Gives the standard output of a command that has to succeed. */
  run(command, variables = {}) {
    const { status, stdout, output } = this.attempt(command, variables);
    if (status !== 0) throw new Error(`${command.join(' ')} ended with ${status}\n${output}`);
    return stdout;
  }
}

/** Puts the commands of these npm packages on the PATH of every project. */
export function installTools(packages) {
  new Project('tools').run(['npm', 'install', ...packages]);
}

/** A git repository of the checkout as it is now, with what is not yet committed. */
export function copyCheckout() {
  const copy = new Project('source');
  const listing = ['ls-files', '-z', '--cached', '--others', '--exclude-standard'];
  for (const file of copy.run(['git', '-C', ROOT, ...listing]).split('\0')) {
    if (file && fs.existsSync(join(ROOT, file))) fs.cpSync(join(ROOT, file), copy.path(file));
  }
  const settings = ['user.name=test', 'user.email=test@example.com', 'commit.gpgsign=false'];
  copy.run(['git', 'init']);
  copy.run(['git', 'add', '.']);
  copy.run(['git', ...settings.flatMap((setting) => ['-c', setting]), 'commit', '-m', 'Copy']);
  fs.symlinkSync(join(ROOT, 'node_modules'), copy.path('node_modules'));
  return copy;
}

/** Gives the tarball's path and the files in it. */
export function pack(source, name) {
  const destination = new Project(name);
  const command = ['npm', 'pack', '--json', '--pack-destination', destination.folder];
  const [{ filename, files }] = Object.values(JSON.parse(source.run(command)));
  return { tarball: destination.path(filename), files: files.map(({ path }) => path) };
}
