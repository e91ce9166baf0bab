// The peers: how they are installed, found and driven. Their own side is in bench/peers/.

import { execFileSync, spawnSync } from 'node:child_process';
import { existsSync, readFileSync } from 'node:fs';
import { join } from 'node:path';

import type { Backend } from 'metal-kv';

import { BUILD, Helper, ROOT } from './helper';

export const PEERS = ['ggml', 'ONNX Runtime', 'mlx-lm'] as const;
export type PeerName = (typeof PEERS)[number];

const VENV = join(BUILD, 'venv');
const PYTHON = process.env.METAL_KV_BENCH_PYTHON || join(VENV, 'bin', 'python');
const GGML_PACKAGE = `@node-llama-cpp/linux-${process.arch}`;
const GGML_ROOT = join(BUILD, 'node_modules', GGML_PACKAGE);
const GGML_LIBRARIES = join(GGML_ROOT, 'bins', `linux-${process.arch}`);
const ON_LINUX = process.platform === 'linux';

/** The Python module that drives each peer, and the packages that it imports. */
const DRIVERS: Record<PeerName, { module: string; packages: string[] }> = {
  ggml: { module: 'ggml', packages: ['numpy'] },
  'ONNX Runtime': { module: 'onnxruntime', packages: ['onnxruntime', 'onnx'] },
  'mlx-lm': { module: 'mlx', packages: ['mlx-lm', 'mlx'] },
};

export const NOT_INSTALLED = 'not installed: run `npm run bench -- --install-peers`';

/** Installs the latest release of each peer under build/. An existing Python is left as it is. */
export function installPeers(): void {
  const run = (command: string, ...args: string[]) =>
    execFileSync(command, args, { stdio: ['ignore', 2, 2] });
  if (ON_LINUX) {
    run('npm', 'install', '--prefix', BUILD, '--ignore-scripts', `${GGML_PACKAGE}@latest`);
  }
  if (process.env.METAL_KV_BENCH_PYTHON) return;
  run('python3', '-m', 'venv', VENV);
  const packages = ['numpy', 'onnx', 'onnxruntime', 'mlx-lm', ON_LINUX ? 'mlx[cpu]' : 'mlx'];
  run(PYTHON, '-m', 'pip', 'install', '--quiet', '--upgrade', ...packages);
}

const versions = new Map<PeerName, string | undefined>();

/** The peer's release, if it is installed. */
export function versionOf(peer: PeerName): string | undefined {
  if (!versions.has(peer)) versions.set(peer, findVersion(peer));
  return versions.get(peer);
}

function findVersion(peer: PeerName): string | undefined {
  const program = 'import sys, importlib.metadata as m; print(*map(m.version, sys.argv[1:]))';
  const found = spawnSync(PYTHON, ['-c', program, ...DRIVERS[peer].packages], { encoding: 'utf8' });
  if (found.status !== 0) return undefined;
  const [version, dependency] = found.stdout.trim().split(' ');
  if (peer === 'ggml') return ggmlVersion();
  return peer === 'mlx-lm' ? `${version} on MLX ${dependency}` : version;
}

function ggmlVersion(): string | undefined {
  if (!existsSync(GGML_LIBRARIES)) return undefined;
  const { version } = JSON.parse(readFileSync(join(GGML_ROOT, 'package.json'), 'utf8'));
  return `from node-llama-cpp ${version}`;
}

/** Work that a peer has set up: a function for each of the results that it can give. */
export type Job<Results> = { [Call in keyof Results]: () => Promise<Results[Call]> };

/** A peer's process, which keeps its jobs' memory until it is disposed. */
export class Peer extends Helper {
  /** `backend` is ours: MLX runs on the GPU when we do. */
  constructor(name: PeerName, backend: Backend) {
    super(PYTHON, ['-B', join(ROOT, 'bench/peers/serve.py'), DRIVERS[name].module], {
      GGML_DIRECTORY: GGML_LIBRARIES,
      MLX_DEVICE: backend === 'metal' ? 'gpu' : 'cpu',
      ORT_DISABLE_TELEMETRY: '1',
      TRANSFORMERS_VERBOSITY: 'error',
      OPENBLAS_NUM_THREADS: '1',
      VECLIB_MAXIMUM_THREADS: '1',
      // One heap of huge pages that never shrinks, so that no peer pays for page faults twice.
      GLIBC_TUNABLES: ['mmap_max=0', `trim_threshold=${2 ** 36}`, 'arena_max=1', 'hugetlb=1']
        .map((setting) => `glibc.malloc.${setting}`)
        .join(':'),
    });
  }

  /** Calls a function of the peer's module. `null` means that the peer cannot do this work. */
  async job<Results>(call: string, options: object): Promise<Job<Results> | null> {
    const made = await this.ask<{ job: number; calls: string[] } | null>(
      JSON.stringify({ call, options }),
    );
    if (!made) return null;
    const remote = (name: string) => () => this.ask(JSON.stringify({ job: made.job, call: name }));
    return Object.fromEntries(made.calls.map((name) => [name, remote(name)])) as Job<Results>;
  }
}

/** For work in which mlx-lm is the only peer. */
export function startMlx(backend: Backend): Peer | undefined {
  return versionOf('mlx-lm') ? new Peer('mlx-lm', backend) : undefined;
}
