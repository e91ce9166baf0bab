// The charts of docs/performance.md: some rows of a suite as bars, in a group for each kind of work.

import type { MeasuredRow, Row } from '../harness';
import { PEERS } from '../support/peers';
import { formatValue } from './format';

const WIDTH = 760;
const BARS_LEFT = 190;
const LONGEST_BAR = 460;
const BARS_TOP = 70;
const LINE = 19;
const GROUP_GAP = 10;
const COLORS = { ours: '#0b62d6', peer: '#9aa4b1', text: '#1f2328', faint: '#59636e' };

export interface Chart {
  suite: string;
  title: string;
  shows: (row: MeasuredRow) => boolean;
}

export const CHARTS: Chart[] = [
  {
    suite: 'node-llama-cpp',
    title: 'node-llama-cpp: the first token after a known system prompt',
    shows: ({ kind }) => kind === 'speed',
  },
  {
    suite: 'serve',
    title: 'Eight chats at once',
    shows: ({ unit, reference }) =>
      unit === 'token/s' && reference.name.startsWith('node-llama-cpp'),
  },
  {
    suite: 'decode',
    title: 'Decode attention over 4,096 tokens: one layer',
    shows: ({ reference }) => PEERS.some((peer) => reference.name.startsWith(peer)),
  },
];

interface Bar {
  name: string;
  speed: number;
  label: string;
}

function barOf(name: string, value: number, { unit }: MeasuredRow): Bar {
  return { name, speed: unit === 's' ? 1 / value : value, label: formatValue(value, unit) };
}

/** For each kind of work, our bar and then the others'. */
function groupBars(rows: MeasuredRow[]): Map<string, Bar[]> {
  const groups = new Map<string, Bar[]>();
  for (const row of rows) {
    const bars = groups.get(row.work) ?? [barOf('metal-kv', row.ours, row)];
    groups.set(row.work, [...bars, barOf(row.reference.name, row.reference.value, row)]);
  }
  return groups;
}

function text(x: number, y: number, content: string, attributes = ''): string {
  const escaped = content.replaceAll('&', '&amp;').replaceAll('<', '&lt;');
  return `<text x="${Math.round(x)}" y="${y}" ${attributes}>${escaped}</text>`;
}

/** Bars show speed, not time, so that a very slow peer does not flatten all the others. */
export function drawChart(chart: Chart, rows: Row[], machine: string): string {
  const groups = groupBars(rows.filter((row) => row.kind !== 'skipped').filter(chart.shows));
  const fastest = Math.max(...[...groups.values()].flat().map((bar) => bar.speed));
  const faint = `fill="${COLORS.faint}"`;
  const shapes = [
    text(20, 30, chart.title, 'font-size="17" font-weight="600"'),
    text(20, 51, `Longer is faster. ${machine}.`, faint),
  ];
  let top = BARS_TOP;
  for (const [work, bars] of groups) {
    shapes.push(text(20, top + 12, work.replaceAll('`', ''), 'font-weight="600"'));
    top += LINE;
    for (const [index, { name, speed, label }] of bars.entries()) {
      const length = Math.max((LONGEST_BAR * speed) / fastest, 1);
      const [color, style] =
        index === 0 ? [COLORS.ours, 'font-weight="600"'] : [COLORS.peer, faint];
      shapes.push(
        text(BARS_LEFT - 8, top + 12, name, `text-anchor="end" ${style}`),
        `<rect x="${BARS_LEFT}" y="${top}" width="${length.toFixed(1)}" height="15" fill="${color}"/>`,
        text(BARS_LEFT + length + 6, top + 12, label, style),
      );
      top += LINE;
    }
    top += GROUP_GAP;
  }
  return [
    `<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 ${WIDTH} ${top}" width="${WIDTH}" height="${top}"`,
    `  font-family="Helvetica, Arial, sans-serif" font-size="13" fill="${COLORS.text}">`,
    '<rect width="100%" height="100%" fill="#fff"/>',
    ...shapes,
    '</svg>\n',
  ].join('\n');
}
