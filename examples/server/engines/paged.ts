// All requests in one batch, whose attention runs in metal-kv. The work is in ../scheduler.ts.

import type { PrefixCache } from 'metal-kv';

import { findModel } from '../decoder/hub.ts';
import { Model } from '../decoder/model.ts';
import { ChatTokenizer } from '../decoder/tokenizer.ts';
import { Scheduler } from '../scheduler.ts';
import type { Settings } from '../settings.ts';
import type { Engine } from './engine.ts';

export async function openEngine(settings: Settings, prefixes: PrefixCache): Promise<Engine> {
  const { stepTokens, draftTokens, kv } = settings;
  const folder = await findModel(settings.model, settings.revision);
  const tokenizer = new ChatTokenizer(folder);
  const model = await Model.load(folder, settings.threads);
  const contextTokens = Math.min(settings.contextTokens ?? Infinity, model.contextLength);
  // What rotation and exact tokens add is small, and without them q4 is far less accurate.
  const storage = { dtype: kv, ...(kv === 'q4' && { rotate: true, exactTokens: 32 }) };
  await model.warmUp(prefixes.device, storage);
  const options = { stepTokens, draftTokens, contextTokens, storage };
  const scheduler = new Scheduler(model, prefixes, options);
  return {
    contextLength: contextTokens,
    shiftsContext: true,
    prompt: (messages) => tokenizer.prompt(messages),
    decode: (tokens) => tokenizer.decode(tokens),
    endsAnswer: (token) => model.stopTokens.has(token),
    run: (job) => scheduler.run(job),
    totals: scheduler.totals,
    [Symbol.asyncDispose]: async () => scheduler[Symbol.dispose](),
  };
}
