// Runs every example of the README and the docs, against dist/, in an empty folder, and compares what
// it prints with what its comments promise.

import { writeFileSync } from 'node:fs';
import { pathToFileURL } from 'node:url';
import { ROOT } from '../../scripts/run';
import { useScratchDirectory } from '../support/scratch';
import { blocksIn, blocksOf, checkOutput, PAGES } from './blocks';
import { install, NEEDS } from './needs';
import { compile, expectToRun } from './programs';

const scratch = useScratchDirectory();
beforeEach(() => install(scratch(), 'metal-kv', ROOT));

const EXAMPLES = PAGES.flatMap((page) => blocksOf(page).map((block) => ({ page, ...block })));

async function runExample({ code, extension, need, promised }) {
  const file = scratch(`example${extension}`);
  writeFileSync(file, code);
  const loader = extension.endsWith('ts')
    ? ['--import', pathToFileURL(require.resolve('tsx'))]
    : [];
  if (need) expect(Object.keys(NEEDS)).toContain(need);
  const provided = await NEEDS[need]?.provide(scratch(), code);
  try {
    const args = [...loader.map(String), ...(provided?.runner ?? []), file];
    checkOutput(expectToRun(scratch(), args, provided?.env), promised);
  } finally {
    await provided?.stop?.();
  }
}

for (const example of EXAMPLES) {
  const { page, line, need } = example;
  const name = `${page}:${line} runs${need ? ` (needs ${need})` : ''}`;
  (NEEDS[need]?.isMet === false ? test.skip : test)(name, () => runExample(example));
}

test('the TypeScript examples are right under strict', () => {
  const typed = EXAMPLES.filter(({ extension, need }) => extension.endsWith('ts') && !need);
  const files = typed.map(({ page, line, extension, code }) => {
    const file = `${page.replace('/', '-')}-${line}${extension}`;
    writeFileSync(scratch(file), code);
    return file;
  });
  writeFileSync(scratch('package.mts'), "export * from 'metal-kv';");
  compile(scratch(), ['--noEmit', 'package.mts', ...files]);
});

test('an example that throws is found, also inside a list', async () => {
  const page = '```text\nsketch\n```\n\n- Item\n\n  ```js\n  throw new Error("stale");\n  ```\n';
  const blocks = blocksIn(page);
  expect(blocks).toMatchObject([{ line: 7, extension: '.cjs' }]);
  await expect(runExample(blocks[0])).rejects.toThrow('stale');
  expect(EXAMPLES.length).toBeGreaterThan(0);
});

test('an example that prints something else than it promises is found', async () => {
  const loop = (comment) =>
    blocksIn(`\`\`\`js\nfor (const n of [1, 12]) console.log([n], 'ms');${comment}\n\`\`\`\n`)[0];
  await runExample(loop(' // [ 1 ] ms, then [ … ] ms'));
  for (const wrong of [' // [ 12 ] ms, then [ 1 ] ms', ' // [ 1 ]', '\n// Prints: [ 2 ] ms']) {
    await expect(runExample(loop(wrong))).rejects.toThrow('It promises');
  }
});
