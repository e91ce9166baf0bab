// The chart of docs/performance.md: the `decode` suite as bars, in a group for each storage type.

import type { MeasuredRow, Row } from '../harness';
import { PEERS } from '../support/peers';
import { digits, formatValue } from './format';

const WIDTH = 760;
const BARS_LEFT = 180;
const LONGEST_BAR = 420;
const BARS_TOP = 76;
const LINE = 19;
const GROUP_GAP = 14;
const COLORS = { ours: '#0b62d6', peer: '#9aa4b1', text: '#1f2328', faint: '#59636e' };

interface Bar {
  name: string;
  seconds: number;
}

/** For each kind of work, our bar and then the peers'. */
function groupBars(rows: Row[]): Map<string, Bar[]> {
  const isBesidePeer = (row: Row): row is MeasuredRow =>
    row.kind === 'speed' && PEERS.some((peer) => row.reference.name.startsWith(peer));
  const groups = new Map<string, Bar[]>();
  for (const { work, ours, reference } of rows.filter(isBesidePeer)) {
    const bars = groups.get(work) ?? [{ name: 'metal-kv', seconds: ours }];
    groups.set(work, [...bars, { name: reference.name, seconds: reference.value }]);
  }
  return groups;
}

function text(x: number, y: number, content: string, attributes = ''): string {
  const escaped = content.replaceAll('&', '&amp;').replaceAll('<', '&lt;');
  return `<text x="${Math.round(x)}" y="${y}" ${attributes}>${escaped}</text>`;
}

/** Bars show speed, not time, so that a very slow peer does not flatten all the others. */
export function drawChart(rows: Row[], machine: string): string {
  const groups = groupBars(rows);
  const leastSeconds = Math.min(...[...groups.values()].flat().map((bar) => bar.seconds));
  const faint = `fill="${COLORS.faint}"`;
  const shapes = [
    text(
      20,
      30,
      'Decode attention over 4,096 tokens: layers a second',
      'font-size="17" font-weight="600"',
    ),
    text(20, 51, `Longer is faster. ${machine}.`, faint),
  ];
  let top = BARS_TOP;
  for (const [work, bars] of groups) {
    shapes.push(text(20, top + 12, work, 'font-size="15" font-weight="600"'));
    for (const [index, { name, seconds }] of bars.entries()) {
      const length = Math.max((LONGEST_BAR * leastSeconds) / seconds, 1);
      const [color, style] =
        index === 0 ? [COLORS.ours, 'font-weight="600"'] : [COLORS.peer, faint];
      const label = `${digits(1 / seconds)} (${formatValue(seconds, 's')} each)`;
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
