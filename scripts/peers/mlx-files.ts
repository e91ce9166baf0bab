// Checks both file formats against the real mlx-lm and safetensors. Caches of tiny models go from
// mlx-lm through a file of ours and back, and the models must then go on as if they had never left.
//
// Usage: PYTHON=path/to/python npx tsx scripts/peers/mlx-files.ts [0.31]

import { execFileSync } from 'node:child_process';
import { mkdtempSync, readdirSync, rmSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';

import { loadCache, openDevice, saveCache } from '../../lib';
import { loadMlxPromptCache, type MlxLayout, saveMlxPromptCache } from '../../lib/mlx';

function python(script: string, ...args: string[]): void {
  const command = process.env.PYTHON ?? 'python3';
  execFileSync(command, [join(__dirname, script), ...args], { stdio: 'inherit' });
}

async function main(directory: string, mlxLm: MlxLayout): Promise<void> {
  using device = openDevice();
  python('mlx-files.py', 'prefill', directory);
  const ownFiles: string[] = [];
  for (const name of readdirSync(directory)) {
    const path = (infix: string) => join(directory, name.replace('.', `.${infix}.`));
    const theirs = await loadMlxPromptCache(device, join(directory, name));
    await saveCache(theirs.cache, path('metal-kv'), { metadata: theirs.metadata });
    const { cache, metadata } = await loadCache(device, path('metal-kv'));
    await saveMlxPromptCache(cache, path('ours'), { metadata, mlxLm });
    ownFiles.push(path('metal-kv'));
  }
  python('safetensors-check.py', ...ownFiles);
  python('mlx-files.py', 'continue', directory);
}

const directory = mkdtempSync(join(tmpdir(), 'metal-kv-mlx-'));
main(directory, (process.argv[2] ?? '0.32') as MlxLayout)
  .catch((error: Error) => {
    console.error(error.message);
    process.exitCode = 1;
  })
  .finally(() => rmSync(directory, { recursive: true }));
