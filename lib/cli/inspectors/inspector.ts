import type { Invocation } from '../command';
import type { Row } from '../format';

/** What `inspect` was pointed at. It exists, and is a directory or a regular file. */
export interface Subject {
  path: string;
  isDirectory: boolean;
  /** Up to the first 64 bytes of a file. */
  start: Uint8Array;
}

export interface Report {
  /** What it is, in a few words. */
  title: string;
  rows: Row[];
  /** What `--json` prints. Its `kind` tells the formats apart. */
  data: { kind: string };
}

/**
 * Describes one format, or gives `null` for a subject of another. One that has the right format but
 * cannot be read is a `MetalKVError`.
 */
export type Inspector = (
  subject: Subject,
  options: Invocation['options'],
) => Promise<Report | null>;
