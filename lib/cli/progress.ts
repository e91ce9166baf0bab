import { formatPercent } from './format';

const BAR_WIDTH = 24;
const CLEAR_LINE = '\r\x1b[K';

/** Runs `work`, with a progress bar on stderr if that is a terminal. The bar is erased after it. */
export async function withProgress<T>(
  label: string,
  work: (onProgress?: (fraction: number) => void) => Promise<T>,
): Promise<T> {
  const { stderr, env } = process;
  if (!stderr.isTTY || env.TERM === 'dumb') return work();

  let shown = '';
  try {
    return await work((fraction) => {
      const bar = '#'.repeat(Math.floor(fraction * BAR_WIDTH)).padEnd(BAR_WIDTH, '-');
      const line = `${label} [${bar}] ${formatPercent(fraction)}`;
      if (line !== shown) stderr.write(CLEAR_LINE + line);
      shown = line;
    });
  } finally {
    if (shown) stderr.write(CLEAR_LINE);
  }
}
