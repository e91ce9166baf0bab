// The peers' side of an attention problem, checked against ours and timed beside it.

import { mkdtempSync, readFileSync, rmSync, writeFileSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';

import type { Device } from 'metal-kv';

import {
  type Contender,
  type Reference,
  type Row,
  sample,
  type Sampling,
  skippedRow,
  speedRow,
} from '../harness';
import type { Attention } from './attention';
import { NOT_INSTALLED, Peer, type PeerName, PEERS, versionOf } from './peers';

/**
 * How far a peer's result may be from ours, relative to its length. Peers round their queries and
 * sums to the cache's type, and quantize in other ways. A wrong result is off by 1 or more.
 */
const TOLERANCE = { f32: 1e-3, f16: 0.03, bf16: 0.05, q8: 0.05, q4: 0.25 };

/** A peer, set up for a problem in the fastest way that it has. */
export interface Rival {
  name: string;
  setting: string;
  run: Contender;
}

/** The processes of the installed peers that run where `device` does. */
export class Rivals {
  /** Rows that name the peers which are not installed. */
  readonly missing: Row[];
  readonly #peers: [PeerName, Peer][];

  constructor({ backend }: Device, names: readonly PeerName[] = PEERS) {
    const wanted = backend === 'metal' ? (['mlx-lm'] as const) : names;
    this.#peers = wanted.filter(versionOf).map((name) => [name, new Peer(name, backend)]);
    this.missing = wanted
      .filter((name) => !versionOf(name))
      .map((name) => skippedRow(`Beside ${name}`, NOT_INSTALLED));
  }

  /** Those that can solve the problem with a cache of one of `dtypes`, and agree with `ours`. */
  async of(ours: Attention, dtypes = [ours.dtype]): Promise<Rival[]> {
    const { shape } = ours;
    const expected = await ours.result();
    const directory = mkdtempSync(join(tmpdir(), 'metal-kv-bench-'));
    const rivals: Rival[] = [];
    const add = async (name: string, peer: Peer, extra = {}) => {
      const options = { ...shape, directory, dtypes, ...extra };
      const job = await peer.job<{ setting: string; run: number }>('attention', options);
      if (!job) return;
      const setting = await job.setting();
      const output = new Float32Array(
        new Uint8Array(readFileSync(join(directory, 'output'))).buffer,
      );
      checkAgreement(`${name} (${setting})`, output, expected, TOLERANCE[ours.dtype]);
      rivals.push({ name, setting, run: job.run });
    };
    try {
      for (const [name, data] of Object.entries(ours.inputs)) {
        writeFileSync(join(directory, name), data);
      }
      for (const [name, peer] of this.#peers) {
        await add(name, peer);
        if (name === 'ggml' && shape.queries === 1 && shape.queryHeads > shape.kvHeads) {
          await add('ggml regrouped', peer, { regrouped: true });
        }
      }
    } finally {
      rmSync(directory, { recursive: true });
    }
    return rivals;
  }

  [Symbol.dispose](): void {
    for (const [, peer] of this.#peers) peer[Symbol.dispose]();
  }
}

function checkAgreement(name: string, theirs: Float32Array, ours: Float32Array, limit: number) {
  const length = (values: Float32Array) => Math.sqrt(values.reduce((sum, x) => sum + x * x, 0));
  const error = length(ours.map((value, i) => value - theirs[i])) / length(ours);
  if (theirs.length === ours.length && error <= limit) return;
  throw new Error(`${name} disagrees with metal-kv: the relative error is ${error}, over ${limit}`);
}

export interface Race<Other extends string> {
  /** Seconds for a layer. */
  times: Record<Other | 'ours', number>;
  /** The rivals and their seconds, fastest first. */
  ranking: Reference[];
}

/** Samples ours, the rivals and `others` in turn. */
export async function race<Other extends string>(
  ours: Attention,
  rivals: Rival[],
  others: Record<Other, Contender>,
  sampling?: Sampling,
): Promise<Race<Other>> {
  const theirs = Object.fromEntries(rivals.map(({ name, run }) => [name, run]));
  const times = await sample<string>({ ours: ours.run, ...theirs, ...others }, sampling);
  const ranking = rivals
    .map(({ name, setting }) => ({ name, setting, value: times[name] }))
    .sort((a, b) => a.value - b.value);
  return { times, ranking };
}

/** Our time beside each of `peers`. */
export function peerRows(work: string, ours: number, peers: Reference[], target?: number): Row[] {
  return peers.map((reference) => speedRow({ work, unit: 's', ours, reference, target }));
}
