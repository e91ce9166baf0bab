// docs/reference.md: it is what the JSDoc gives, and its examples compile, run and keep their word.
// They share a preamble, so they are one program. Those with a need are run by examples.test.ts.

import { copyFileSync, readFileSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import * as main from 'metal-kv';
import * as llama from 'metal-kv/llama';
import * as mlx from 'metal-kv/mlx';
import { pageOf } from '../../scripts/reference/page';
import { ROOT } from '../../scripts/run';
import { useScratchDirectory } from '../support/scratch';
import { blocksIn, checkOutput, REFERENCE } from './blocks';
import { install } from './needs';
import { compile, expectToRun } from './programs';

const scratch = useScratchDirectory();
beforeEach(() => install(scratch(), 'metal-kv', ROOT));

const PAGE = readFileSync(join(ROOT, REFERENCE), 'utf8');
const [preamble, ...examples] = blocksIn(PAGE).filter(({ need }) => !need);

const END = '-- end of an example --';

/** Imports all that an entry point has, but for what an earlier one has too. */
function importsOf(entry, exports, earlier = {}) {
  const names = Object.keys(exports).filter((name) => !(name in earlier));
  return `import { ${names.join(', ')} } from '${entry}';`;
}

/** The files that the page names for llama.cpp. */
async function writeStates() {
  const fixtures = join(ROOT, 'test/fixtures/conversions');
  const [model, system, chat] = ['model.gguf', 'system.bin', 'chat.bin'].map((name) =>
    scratch(name),
  );
  copyFileSync(join(fixtures, 'llama.gguf'), model);
  copyFileSync(join(fixtures, 'llama-f16.bin'), chat);
  using device = main.openDevice({ backend: 'cpu' });
  const { cache, tokens } = await llama.importLlamaState(device, chat, { model });
  cache.trim(2);
  await llama.exportLlamaState(cache, system, { model, tokens: tokens.slice(0, -2), like: chat });
  await llama.encodeDeltaFile(chat, { path: system }, scratch('chat.delta'), { minSavedBytes: 0 });
}

test('the reference is what the JSDoc gives', () => {
  expect(expectToRun(ROOT, ['scripts/reference/main.js', '--check'])).toBe('');
});

test('a method without an example is refused', () => {
  const common = { signatures: [], text: 'Text.', members: [] };
  const method = { ...common, name: 'run', kind: 'function' };
  const items = [{ ...common, name: 'Job', kind: 'class', example: 'x', members: [method] }];
  expect(() => pageOf('', [{ name: 'jobs', text: '', items }])).toThrow('Job.run needs');
});

test('its examples compile under strict, run, and print what they promise', async () => {
  const program = [
    "import { readFileSync } from 'node:fs';",
    importsOf('metal-kv', main),
    importsOf('metal-kv/llama', llama, main),
    importsOf('metal-kv/mlx', mlx, main),
    ...examples.map(
      ({ line, code }) =>
        `{ ${preamble.code}\n// ${REFERENCE}:${line}\n{\n${code}}\nconsole.log('${END}'); }`,
    ),
  ];
  writeFileSync(scratch('examples.mts'), program.join('\n'));
  copyFileSync(join(__dirname, 'types.mts'), scratch('types.mts'));
  writeFileSync(scratch('options.mts'), optionsLeftUndefined());
  compile(scratch(), ['--exactOptionalPropertyTypes', 'examples.mts', 'types.mts', 'options.mts']);

  await writeStates();
  const output = expectToRun(scratch(), ['examples.mjs'], { METAL_KV_BACKEND: 'cpu' });
  const outputs = output.split(`${END}\n`).slice(0, -1);
  expect(outputs).toHaveLength(examples.length);
  expect(examples.length).toBeGreaterThan(100);
  const broken = examples.flatMap(({ line, promised }, i) => {
    try {
      checkOutput(outputs[i], promised);
      return [];
    } catch (error) {
      return `${REFERENCE}:${line}: ${error.message}`;
    }
  });
  expect(broken).toEqual([]);
  expectToRun(scratch(), ['types.mjs'], { METAL_KV_BACKEND: 'cpu' });
}, 300_000);

/** A program that gives `undefined` for each optional field of each type of options. */
function optionsLeftUndefined() {
  const sections = PAGE.split(/^## /m).slice(1);
  const types = sections.flatMap((section) =>
    [...section.matchAll(/^#### type (\w+Options|HostInput|TensorInput|Rope|ParentFile)$/gm)].map(
      ([, name]) => `import('${section.split('\n')[0]}').${name}`,
    ),
  );
  expect(types.length).toBeGreaterThan(30);
  const assign = (type, i) => `const options${i}: ${type} = blank<${type}>();`;
  return [
    'declare function blank<T>(): { [K in keyof T]: {} extends Pick<T, K> ? undefined : T[K] };',
    ...types.map((type) => type.replace(/\.FetchOptions$/, '$&<{ keys: object }>')).map(assign),
    '// @ts-expect-error -- a field that does not take undefined is found',
    assign('{ field?: number }', types.length),
  ].join('\n');
}
