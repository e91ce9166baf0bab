// A plan as people read it.

import { formatBytes, formatCount } from '../format';
import type { Figures, Plan } from './plan';

type Column = [title: string, cell: (figures: Figures) => string];

function columnsOf({ layers, contextTokens }: Plan): Column[] {
  const columns: Column[] = [['Per token', (f) => formatBytes(f.bytesPerToken)]];
  if (layers.sliding || layers.chunked) {
    columns.push(['Past the window', (f) => formatBytes(f.bytesPerTokenPastWindows)]);
  }
  if (contextTokens) {
    columns.push([
      `At ${formatCount(contextTokens, 'token')}`,
      (f) => formatBytes(f.contextBytes ?? 0),
    ]);
  }
  columns.push([
    'Tokens that fit',
    (f) => f.tokensThatFit?.toLocaleString('en-US') ?? 'any number',
  ]);
  return columns;
}

/** The first column is aligned left, and the others right. */
function formatTable(rows: string[][]): string[] {
  const widths = rows[0].map((_, i) => Math.max(...rows.map((row) => row[i].length)));
  return rows.map((row) =>
    row.map((cell, i) => (i === 0 ? cell.padEnd(widths[i]) : cell.padStart(widths[i]))).join('   '),
  );
}

const SPANS = {
  images: 'The tokens of an image see each other',
  'images-in-windows': 'The tokens of an image see each other in sliding layers',
  prefix: 'The tokens before the reply see each other',
  blocks: 'The tokens of a block that is predicted at once see each other',
};

function notesOf({ defaults, bidirectional }: Plan): string[] {
  const assumed = Object.entries(defaults).map(([key, value]) => `${key} ${String(value)}`);
  return [
    ...(assumed.length > 0 ? [`Not stated, so defaults were used: ${assumed.join(', ')}`] : []),
    ...(bidirectional ? [`${SPANS[bidirectional]}: pass them to beginStep as bidirectional`] : []),
  ];
}

export function formatPlan(plan: Plan, memorySource: string): string {
  const columns = columnsOf(plan);
  const rows = [['Type', ...columns.map(([title]) => title)]];
  const notes = notesOf(plan);
  for (const [dtype, figures] of Object.entries(plan.dtypes)) {
    const label = dtype === plan.defaultDtype ? `${dtype} (default)` : dtype;
    if ('unavailable' in figures) notes.push(`No ${dtype}: ${figures.unavailable}`);
    else rows.push([label, ...columns.map(([, cell]) => cell(figures))]);
  }
  const layers = Object.entries(plan.layers).map(
    ([kind, count]) => `${count} ${kind === 'none' ? 'with no cache' : kind}`,
  );
  const sharers = formatCount(plan.batch, 'sequence');
  return [
    `Layers: ${layers.join(', ')}`,
    `Memory: ${formatBytes(plan.memoryBytes)}${memorySource} for ${sharers}`,
    '',
    ...formatTable(rows),
    ...(notes.length > 0 ? ['', ...notes] : []),
  ].join('\n');
}
