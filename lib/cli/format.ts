// Numbers and tables as people read them.

const UNITS = ['KiB', 'MiB', 'GiB', 'TiB'];

export type Row = [label: string, text: string];

/** "1 cell", "60,000 cells". */
export function formatCount(count: number, noun: string): string {
  return `${count.toLocaleString('en-US')} ${noun}${count === 1 ? '' : 's'}`;
}

/** "512 bytes", "1.5 GiB". */
export function formatBytes(bytes: number): string {
  if (bytes < 1024) return formatCount(bytes, 'byte');
  let amount = bytes / 1024;
  let unit = 0;
  for (; amount >= 1023.95 && unit < UNITS.length - 1; unit++) amount /= 1024;
  return `${amount.toFixed(1)} ${UNITS[unit]}`;
}

/** Rounded down, so that only the whole is "100%". */
export function formatPercent(fraction: number): string {
  return `${Math.floor(100 * fraction)}%`;
}

/** Two indented columns. */
export function formatRows(rows: Row[]): string {
  const width = Math.max(...rows.map(([label]) => label.length));
  return rows.map(([label, text]) => `  ${label.padEnd(width)}  ${text}`).join('\n');
}

/** Indented JSON. A bigint becomes a decimal string, since a JSON number would lose digits. */
export function formatJson(value: unknown): string {
  return JSON.stringify(value, (_, v: unknown) => (typeof v === 'bigint' ? String(v) : v), 2);
}
