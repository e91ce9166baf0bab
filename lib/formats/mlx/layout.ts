/** The two ways in which mlx-lm lays out a prompt cache, each named by a release that writes it. */
export type MlxLayout = '0.31' | '0.32';

/** What the keys of the metadata begin with. */
export const PREFIXES = {
  '0.31': { fields: '0.', user: '1.', classes: '2.' },
  '0.32': { user: '0.', classes: '1.', scalars: '2.' },
} as const;

/** Neither has a marker. The newer one's list of scalars begins with an empty placeholder. */
export function layoutOf(metadata: ReadonlyMap<string, string>): MlxLayout | undefined {
  const first = metadata.get('2.0');
  if (first === '') return metadata.has('1.0') ? '0.32' : undefined;
  return first === undefined ? undefined : '0.31';
}
