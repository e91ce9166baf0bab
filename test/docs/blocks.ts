// The programs in the README and the docs.

import { readdirSync, readFileSync } from 'node:fs';
import { join } from 'node:path';
import { ROOT } from '../../scripts/run';

export const PAGES = [
  'README.md',
  ...readdirSync(join(ROOT, 'docs')).map((file) => `docs/${file}`),
].filter((page) => page.endsWith('.md'));

/** Generated. Its blocks without a `need` are fragments, which follow a preamble. */
export const REFERENCE = 'docs/reference.md';

const FENCED = /^( *)```(js|javascript|ts|typescript)\b.*\n([^]*?)^\1```$/gm;

const PROMISE = /console\.log\(.*; \/\/ (.+)$|^ *\/\/ Prints: (.+)$/gm;

/**
 * Each js and ts block. A first line such as `// Needs Redis` gives its `need`. The comment
 * after a `console.log` is `promised` as its output, and `, then ` parts the outputs of a loop.
 */
export function blocksIn(markdown: string) {
  return [...markdown.matchAll(FENCED)].map(({ 1: indent, 2: language, 3: body, index }) => {
    const code = body.replace(new RegExp(`^${indent}`, 'gm'), '');
    const format = /^(import|export)\b|^(const .* = )?await /m.test(code) ? 'm' : 'c';
    return {
      line: markdown.slice(0, index).split('\n').length,
      code,
      extension: `.${format}${language[0]}s`,
      promised: [...code.matchAll(PROMISE)].flatMap(([, a, b]) => (a ?? b).split(', then ')),
      need: /^\/\/ Needs (?:an? )?(\w+)/.exec(code)?.[1],
    };
  });
}

/** The blocks of a page that are whole programs. */
export function blocksOf(page: string) {
  const blocks = blocksIn(readFileSync(join(ROOT, page), 'utf8'));
  return blocks.filter(({ need }) => need || page !== REFERENCE);
}

/** Throws unless `output` has each promise as whole lines, in order. `…` stands for any text. */
export function checkOutput(output: string, promised: string[]) {
  let rest = output;
  for (const text of promised) {
    const escaped = text.replace(/[\\^$.*+?()[\]{}|]/g, '\\$&');
    const pattern = escaped.replace(/ +/g, '\\s+').replaceAll('…', '.*');
    const found = new RegExp(`^${pattern}\\n`, 'm').exec(rest);
    if (!found) throw new Error(`It promises "${text}", but prints:\n${output}`);
    rest = rest.slice(found.index + found[0].length);
  }
}
