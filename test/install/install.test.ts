// The ways to install the package, and the ways to use it once it is installed.

import { readFileSync } from 'node:fs';
import { basename, dirname, join } from 'node:path';
import { pathToFileURL } from 'node:url';
import manifest from '../../package.json';
import { ROOT, tool } from '../../scripts/run';
import { blocksOf, checkOutput, PAGES } from '../docs/blocks';
import { copyCheckout, installTools, pack, Project, removeProjects } from './project';

const PACKAGE = 'node_modules/metal-kv';
const LOCAL_BUILD = `${PACKAGE}/build/Release/metal_kv.node`;
const PREBUILD = `prebuilds/${process.platform}-${process.arch}/metal_kv.node`;
const MANAGERS = ['pnpm@12.30.1', '@yarnpkg/cli-dist@4.19.0', 'bun@1.5.0'];
const NO_COMPILER = { CC: 'false', CXX: 'false' };
const ENTRY_POINTS = Object.keys(manifest.exports)
  .filter((path) => !path.endsWith('.json'))
  .map((path) => join('metal-kv', path));

const EXAMPLE = blocksOf('README.md').find(({ need }) => !need).code;
const AS_COMMONJS = EXAMPLE.replace(/^import (.*) from (.*);$/gm, 'const $1 = require($2);');
const AS_MODULE = EXAMPLE.replace(/^const (.*) = require\((.*)\);$/gm, 'import $1 from $2;');

let source, tarball, files;
/** A project that has installed the tarball. */
let user;

function runExample(project, runtime = 'node') {
  project.write('example.cjs', AS_COMMONJS);
  return project.attempt([...runtime.split(' '), 'example.cjs']);
}

function expectExampleToRun(project, runtime?) {
  expect(runExample(project, runtime)).toMatchObject({
    status: 0,
    stdout: expect.stringMatching(/\w/),
  });
}

beforeAll(() => {
  source = copyCheckout();
  ({ tarball, files } = pack(source, 'tarball'));
  installTools(MANAGERS);
  user = new Project('user');
  user.run(['npm', 'install', tarball]);
});

afterAll(removeProjects);

describe('the tarball', () => {
  test("has the engines' header, and no tests, simulator or build", () => {
    expect(files).toEqual(expect.arrayContaining(['include/metal_kv.h', 'README.md', 'LICENSE']));
    expect(files.filter((file) => /test\/|metal-sim|^build\/|tsbuildinfo/.test(file))).toEqual([]);
  });

  test('is clean for publint', () => {
    expect(source.run([tool('publint'), '--strict', tarball])).toMatch(/All good/);
  });

  test('has the right types for every kind of resolution', () => {
    expect(source.run([tool('attw'), tarball])).toMatch(/No problems found/);
  });
});

describe("once it is installed, the README's example of an engine runs", () => {
  test('from CommonJS', () => expectExampleToRun(user));

  test('from ESM', () => {
    user.write('example.mjs', AS_MODULE);
    expect(user.run(['node', 'example.mjs'])).toMatch(/\w/);
  });

  test('from strict TypeScript, which also checks the declarations', () => {
    const everything = ENTRY_POINTS.map((name, i) => `export * as entry${i} from '${name}';`);
    const sources = { 'typed.cts': AS_MODULE, 'typed.mts': AS_MODULE, 'all.mts': everything };
    for (const [name, code] of Object.entries(sources)) user.write(name, [code].flat().join('\n'));
    user.run([
      ...[tool('tsc'), '--strict', '--module', 'nodenext', '--target', 'es2022'],
      ...['--types', 'node', '--typeRoots', join(ROOT, 'node_modules/@types')],
      ...Object.keys(sources),
    ]);
    for (const file of ['typed.cjs', 'typed.mjs']) expect(user.run(['node', file])).toMatch(/\w/);
  });

  test("inside the user's own jest, from two files in one process", () => {
    const checksErrors = `
      const { MetalKVError, openDevice } = require('metal-kv');
      expect(() => openDevice({ threads: 0 })).toThrow(MetalKVError);`;
    for (const name of ['first', 'second']) {
      user.write(`${name}.test.js`, `test('runs', () => { {${AS_COMMONJS}} ${checksErrors} });`);
    }
    const results = JSON.parse(user.run([tool('jest'), '--runInBand', '--silent', '--json']));
    expect(results).toMatchObject({ numPassedTests: 2, numFailedTests: 0 });
  });
});

test("the manual's leak check fails a test that forgets to dispose", () => {
  const { code } = blocksOf('docs/install.md').find(({ need }) => need === 'jest');
  user.write('leaks.spec.js', code.replace('cache.dispose();', ''));
  const { status, output } = user.attempt([tool('jest'), 'leaks']);
  expect([status, output]).toEqual([1, expect.stringMatching(/Expected: 0\s+Received: [1-9]/)]);
  user.run(['rm', 'leaks.spec.js']);
});

describe('under Bun', () => {
  const examples = PAGES.flatMap((page) => blocksOf(page).map((block) => ({ page, ...block })));

  // Bun prints objects in a way of its own, and the docs promise Node's.
  const FORMAT = "console.log = (...all) => console.info('%s', require('util').format(...all));";
  beforeAll(() => user.write('format.cjs', FORMAT));

  test.each(examples.filter(({ need }) => !need))('$page:$line runs', (example) => {
    const file = `${example.page}/${example.line}/example${example.extension}`;
    user.write(file, example.code);
    const options = ['--preload', user.path('format.cjs'), '--cwd', dirname(file)];
    checkOutput(user.run(['bun', 'run', ...options, basename(file)]), example.promised);
  });

  test('doctor finds all well, and does not compare kernels with themselves', () => {
    const report = user.run(['bun', '--bun', 'metal-kv', 'doctor']);
    expect(report).toMatch(/Bun +v[^]*Kernels +not checked.*\s+Save and load +ok[^]*All is well/);
  });
});

test.each(ENTRY_POINTS)('import and require give the same %s, with no optional peer', (name) => {
  user.write(
    'same.mjs',
    `import { createRequire } from 'node:module';
     import * as imported from '${name}';
     const required = Object.entries(createRequire(import.meta.url)('${name}'));
     console.log(JSON.stringify(required.map(([key, value]) => imported[key] === value)));`,
  );
  expect(new Set(JSON.parse(user.run(['node', 'same.mjs'])))).toEqual(new Set([true]));
  expect(Object.keys(manifest.peerDependencies).filter((p) => user.has('node_modules', p))).toEqual(
    [],
  );
});

test('the command is installed, and finds all well', () => {
  expect(user.run(['npx', '--no', 'metal-kv', 'doctor'])).toMatch(/All is well/);
});

test("a git URL installs, by the README's commands", () => {
  const project = new Project('git');
  const [, commands] = /```sh\n(.*?)```/s.exec(readFileSync(join(ROOT, 'README.md'), 'utf8'));
  const script = commands.replace('file:///path/to/metal-kv', '"$SOURCE"');
  project.run(['sh', '-ec', script], { SOURCE: pathToFileURL(source.folder).href });
  expectExampleToRun(project);
});

describe('where install scripts are skipped', () => {
  // The commands of docs/install.md, and what runs a program there.
  test.each([
    ['npm', 'npm install --ignore-scripts', 'npx --no', 'node'],
    ['pnpm', 'pnpm add --ignore-scripts', 'pnpm exec', 'node'],
    ['Yarn', 'yarn add', 'yarn', 'yarn node'],
    ['Bun', 'bun add', 'bun run', 'bun'],
  ])('with %s, the error names a command that works', (name, install, execute, runtime) => {
    const project = new Project(name);
    project.write('package.tgz', readFileSync(tarball));
    project.run([...install.split(' '), './package.tgz']);
    const failure = project.attempt([...execute.split(' '), 'metal-kv', 'build'], NO_COMPILER);
    expect(failure).toMatchObject({ status: 1, output: expect.stringMatching(/That needs /) });

    const { status, output } = runExample(project, runtime);
    expect(status).toBe(1);
    const [, command] = /Compile it with:\n +(.+)/.exec(output);
    project.run(['sh', '-c', command]);
    expectExampleToRun(project, runtime);
  });
});

describe('a bundled prebuild', () => {
  test('is used without a compiler', () => {
    source.write(PREBUILD, readFileSync(user.path(LOCAL_BUILD)));
    const project = new Project('prebuilt');
    project.run(['npm', 'install', pack(source, 'release').tarball], NO_COMPILER);
    expect(project.has(PACKAGE, 'build')).toBe(false);
    expectExampleToRun(project);
  });

  test('that does not load is passed over for a build, which wipes nothing', () => {
    user.write(`${PACKAGE}/${PREBUILD}`, 'for another system');
    user.write(`${PACKAGE}/build/kept`, '');
    user.run(['rm', LOCAL_BUILD]);
    user.run(['npm', 'rebuild', 'metal-kv']);
    expectExampleToRun(user);
    expect(user.has(PACKAGE, 'build/kept')).toBe(true);
  });
});
