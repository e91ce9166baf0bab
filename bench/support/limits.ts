// The limits of the machine, as contenders.

import { execFileSync } from 'node:child_process';
import { mkdirSync, statSync } from 'node:fs';
import { join } from 'node:path';

import type { StorageType } from 'metal-kv';

import { type Contender, sample } from '../harness';
import { BUILD, Helper, ROOT } from './helper';

const PROGRAM = join(BUILD, 'limits');
const SOURCES = [join(__dirname, 'limits.cc'), join(ROOT, 'src-native/cpu/memory.cc')];
const READ_LOOPS = ['read', 'read-ahead', 'read-streams', 'read-streams-ahead'];

function compile(): void {
  const builtAt = statSync(PROGRAM, { throwIfNoEntry: false })?.mtimeMs ?? 0;
  if (SOURCES.every((source) => statSync(source).mtimeMs < builtAt)) return;
  mkdirSync(BUILD, { recursive: true });
  const [compiler, ...prefix] = (process.env.CXX || 'c++').split(' ');
  const thisProcessor = process.arch === 'x64' ? '-march=native' : '-mcpu=native';
  const flags = ['-std=c++20', '-O3', '-ffp-contract=fast', '-pthread', thisProcessor];
  const files = ['-I', join(ROOT, 'src-native'), ...SOURCES, '-o', PROGRAM];
  execFileSync(compiler, [...prefix, ...flags, ...files], { stdio: ['ignore', 2, 2] });
}

export class Limits extends Helper {
  constructor() {
    compile();
    super(PROGRAM);
  }

  /** Reads `bytes` of memory, by whichever loop a trial finds fastest. */
  async read(bytes: number, threads = 1): Promise<Contender> {
    const loops = READ_LOOPS.map((name) => [name, this.#loop(name, threads, bytes)] as const);
    const times = await sample(Object.fromEntries(loops), { rounds: 5 });
    return loops.reduce((best, loop) => (times[loop[0]] < times[best[0]] ? loop : best))[1];
  }

  /** Copies `bytes` with the C library's memcpy, into memory that was written before. */
  memcpy(bytes: number): Contender {
    return this.#loop('memcpy', 1, bytes);
  }

  /** Does `operations` in f32, as fused multiply-adds (of two operations each) on registers. */
  multiplyAdd(operations: number, threads = 1): Contender {
    return this.#loop('fma', threads, operations);
  }

  /** Converts so many stored values, and multiplies each with `heads` query heads, on registers. */
  products(values: number, dtype: StorageType, heads: number): Contender {
    return this.#loop(`products-${dtype}-${heads}`, 1, values);
  }

  #loop(name: string, threads: number, amount: number): Contender {
    return () => this.ask<number>(`${name} ${threads} ${Math.round(amount)}`);
  }
}
