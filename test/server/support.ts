// These tests run a real model, under node:test because ONNX Runtime refuses the typed arrays of
// jest's realm. `npm run test:server` readies the model and runs them.

import { mkdtempSync, rmSync } from 'node:fs';
import { createRequire } from 'node:module';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { after } from 'node:test';
import { EXAMPLE } from '../../scripts/peers/export-model';

process.env.ORT_DISABLE_TELEMETRY = '1';

/** Loads the CommonJS build of one of the example's dependencies. The server loads the ESM one. */
export const requireFromExample = createRequire(join(EXAMPLE, 'package.json'));

export const SYSTEM = {
  role: 'system',
  content: 'You are a helpful AI assistant named SmolLM, trained by Hugging Face',
};

export const user = (content) => ({ role: 'user', content });
export const assistant = (content) => ({ role: 'assistant', content });

const root = mkdtempSync(join(tmpdir(), 'metal-kv-test-'));
after(() => rmSync(root, { recursive: true, force: true }));

/** An empty folder that is removed when the tests of the file are over. */
export const scratchFolder = () => mkdtempSync(join(root, 'store-'));
