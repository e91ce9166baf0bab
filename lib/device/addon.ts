// Finds and loads the native addon.

import { existsSync } from 'node:fs';
import { join, resolve } from 'node:path';
import { messageOf, MetalKVError } from '../util/errors';

/** A type-tagged value that only native code can look into. */
export type NativeHandle = object;

export type HostArray = Float32Array | Int32Array | Uint16Array | Uint8Array;

type Send<Result> = (
  device: NativeHandle,
  packet: Float64Array,
  length: number,
  ...arrays: HostArray[]
) => Result;

/** The functions of src-native/binding/addon.cc. */
export interface Addon {
  interfaceVersion: number;
  /** The number of a Mac's fastest cores; 0 elsewhere. */
  performanceCores: number;
  open(
    backend: string,
    threads: number,
    workspaceBytes: number,
    stagingBytes: number,
    /** Lowers the most work in a Metal command buffer, which is 2^34 multiply-adds. */
    commandBufferWork?: number,
  ): NativeHandle;
  close(device: NativeHandle): void;
  describe(device: NativeHandle): {
    name: string;
    maxBufferBytes: number;
    workingSetBytes: number;
    workspaceBytes: number;
    workspaceBuffers: number;
  };
  stats(device: NativeHandle): { dispatches: number; commandBuffers: number };
  /** The bytes that the whole process may still allocate. It is negative if it holds too many. */
  headroom(device: NativeHandle): number;
  allocate(device: NativeHandle, bytes: number): number;
  adopt(device: NativeHandle, memory: unknown, bytes: number): number;
  release(device: NativeHandle, buffer: number): void;
  isBusy(device: NativeHandle, buffer: number): boolean;
  bufferHandle(device: NativeHandle, buffer: number): NativeHandle;
  run: Send<void>;
  upload: Send<boolean>;
  download: Send<boolean>;
  prefault: Send<Promise<void>>;
  prepare: Send<Promise<void>>;
  /** Emits the warnings that `prepare` has left. `run` does so too. */
  warn(device: NativeHandle): void;
  synchronize(device: NativeHandle): void;
  /** The ticket that ends all queued work, or 0 if there is none. */
  flush(device: NativeHandle): number;
  finished(device: NativeHandle, ticket: number): Promise<void>;
}

const INTERFACE_VERSION = 6;
const ROOT = join(__dirname, '..', '..');

/** An addon, and the file that it came from. */
export interface FoundAddon {
  addon: Addon;
  path: string;
}

const loaded = new Map<string | undefined, FoundAddon>();

/** `METAL_KV_ADDON` if it is set; else a bundled prebuild, else a local build. */
export function findAddon(): FoundAddon {
  const override = process.env.METAL_KV_ADDON || undefined;
  const found = loaded.get(override) ?? search(override);
  loaded.set(override, found);
  return found;
}

export function loadAddon(): Addon {
  return findAddon().addon;
}

function search(override: string | undefined): FoundAddon {
  const paths = override
    ? [resolve(override)]
    : [
        join(ROOT, 'prebuilds', `${process.platform}-${process.arch}`, 'metal_kv.node'),
        join(ROOT, 'build', 'Release', 'metal_kv.node'),
        join(ROOT, 'build', 'cmake', 'Release', 'metal_kv.node'),
      ];
  const failures: string[] = [];
  for (const path of paths) {
    try {
      if (!existsSync(path)) throw new Error('not there');
      // eslint-disable-next-line @typescript-eslint/no-require-imports -- the path is only known now
      const addon = require(path) as Addon;
      if (addon.interfaceVersion === INTERFACE_VERSION) return { addon, path };
      throw new Error('not built from this version of metal-kv');
    } catch (error) {
      failures.push(`  ${path}: ${messageOf(error)}`);
    }
  }
  const remedy = override ? 'Correct or unset METAL_KV_ADDON.' : howToBuild();
  throw new MetalKVError(
    'ERR_UNSUPPORTED',
    `Could not load the metal-kv addon.\n${failures.join('\n')}\n${remedy}`,
  );
}

function howToBuild(): string {
  const command = join(ROOT, 'dist', 'cli', 'main.js');
  if (!existsSync(command)) {
    return 'If a bundler moved this code, mark metal-kv as external. In a checkout, run: npm run build';
  }
  // A whole path, since `npx metal-kv` works only where the package is a direct dependency.
  const quoted = /^[\w@+./-]+$/.test(command) ? command : `'${command.replaceAll("'", "'\\''")}'`;
  // Under Yarn's Plug'n'Play, only a Node that Yarn starts can find the package's dependencies.
  const node = process.versions.pnp ? 'yarn node' : 'node';
  return `Your package manager may have skipped its install script. Compile it with:\n  ${node} ${quoted} build`;
}
