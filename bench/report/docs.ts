// Writes results into docs/performance.md, between comments that name each generated part.

import { readFileSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';

import type { SuiteResult } from '../harness';
import { ROOT } from '../support/helper';
import { CHARTS, drawChart } from './chart';
import { formatTable } from './format';
import { formatMachine, type Machine } from './machine';

const PAGE = join(ROOT, 'docs/performance.md');

function marked(name: string, text: string): string {
  return `<!-- begin ${name} -->\n\n${text}\n\n<!-- end ${name} -->`;
}

/** A part with its two comments. */
function findPart(page: string, name: string): string | undefined {
  return new RegExp(`<!-- begin ${name} -->.*<!-- end ${name} -->`, 's').exec(page)?.[0];
}

function replacePart(page: string, name: string, text: string): string {
  const part = findPart(page, name);
  if (!part) throw new Error(`docs/performance.md has lost its "begin ${name}" or "end" comment`);
  return page.replace(part, () => marked(name, text));
}

/** The page names one machine, so a run that keeps some of its rows must be on that one. */
export function checkSameMachine(machine: Machine): void {
  const part = findPart(readFileSync(PAGE, 'utf8'), 'machine');
  if (part === marked('machine', formatMachine(machine))) return;
  throw new Error(
    'docs/performance.md was measured on another machine or with other peers. ' +
      'To replace it, use --write-docs with all suites.',
  );
}

/** The page with `results` in it. Suites that were not run, or failed, keep what they had. */
export function withResults(page: string, results: SuiteResult[], order: string[]): string {
  const sections = order.flatMap((name) => {
    const result = results.find((each) => each.name === name && !each.failed);
    if (!result) return findPart(page, `suite ${name}`) ?? [];
    const { title, setting, rows, warning } = result;
    const text = [`### ${title}`, `\`npm run bench -- ${name}\`. ${setting}`, formatTable(rows)];
    if (warning) text.push(`**${warning}**`);
    return marked(`suite ${name}`, text.join('\n\n'));
  });
  return replacePart(page, 'results', sections.join('\n\n'));
}

export function writeDocs(machine: Machine, results: SuiteResult[], order: string[]): void {
  if (results.some((result) => result.failed)) checkSameMachine(machine);
  const page = replacePart(readFileSync(PAGE, 'utf8'), 'machine', formatMachine(machine));
  writeFileSync(PAGE, withResults(page, results, order));
  for (const chart of CHARTS) {
    const result = results.find(({ name, failed }) => name === chart.suite && !failed);
    if (!result) continue;
    const svg = drawChart(chart, result.rows, `${machine.Device} on ${machine.Machine}`);
    writeFileSync(join(ROOT, `docs/charts/${chart.suite}.svg`), svg);
  }
}
