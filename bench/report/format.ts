// Rows as text.

import type { Row, Unit } from '../harness';

const SCALES: Record<Unit, [size: number, name: string][]> = {
  s: [
    [1, ' s'],
    [1e-3, ' ms'],
    [1e-6, ' µs'],
    [1e-9, ' ns'],
  ],
  B: [
    [1e9, ' GB'],
    [1e6, ' MB'],
    [1e3, ' kB'],
    [1, ' B'],
  ],
  'B/s': [
    [1e9, ' GB/s'],
    [1e6, ' MB/s'],
  ],
  'flop/s': [[1e9, ' GFLOP/s']],
  'token/s': [[1, ' tokens/s']],
  '×': [[1, '×']],
};

const HEADINGS = ['Work', 'metal-kv', 'Beside', 'Ratio', 'Target', 'Met'];

export function digits(value: number): string {
  return value.toLocaleString('en-US', { maximumSignificantDigits: 3 });
}

export function formatValue(value: number, unit: Unit): string {
  const scales = SCALES[unit];
  const [size, name] = scales.find(([least]) => value >= least) ?? scales[scales.length - 1];
  return digits(value / size) + name;
}

/** A row's text under each of `HEADINGS`. */
function cellsOf(row: Row): string[] {
  if (row.kind === 'skipped') return [row.work, 'not measured', row.reason, '', '', ''];
  const { work, unit, ours, reference, kind, ratio, target, met } = row;
  const setting = reference.setting ? ` (${reference.setting})` : '';
  return [
    work,
    formatValue(ours, unit),
    `${reference.name}${setting}: ${formatValue(reference.value, unit)}`,
    `${digits(ratio)}× the ${kind}`,
    target === undefined ? '' : `${kind === 'speed' ? '≥' : '≤'} ${digits(target)}×`,
    met === undefined ? '' : met ? 'yes' : 'NO',
  ];
}

/** A Markdown table, whose columns are aligned so that it also reads well in a terminal. */
export function formatTable(rows: Row[]): string {
  const lines = [HEADINGS, ...rows.map(cellsOf)];
  const widths = HEADINGS.map((_, column) => Math.max(...lines.map((line) => line[column].length)));
  lines.splice(
    1,
    0,
    widths.map((width) => '-'.repeat(width)),
  );
  const pad = (line: string[]) => line.map((cell, column) => cell.padEnd(widths[column]));
  return lines.map((line) => `| ${pad(line).join(' | ')} |`).join('\n');
}
