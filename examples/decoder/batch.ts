// Greedy decoding of several prompts as one batch, whose rows retire as they finish.

import type { Device, PrefixCache } from 'metal-kv';

import { argmax } from './math';
import type { Model, Storage } from './model';

export interface BatchOptions {
  /** The most tokens to add to each prompt. */
  maxTokens: number;
  storage?: Storage;
  /** Prompts start from what it holds, and finished rows are left in it for a later turn. */
  prefixes?: PrefixCache;
  /** Called after each step. */
  onStep?: (replies: readonly Reply[]) => void;
}

export interface Reply {
  prompt: number[];
  /** How many of the prompt's tokens came from the prefix cache. */
  reused: number;
  /** What the model has added, with the token that stopped it, if one did. */
  tokens: number[];
  finished: boolean;
}

export async function generate(
  device: Device,
  model: Model,
  prompts: number[][],
  { maxTokens, storage, prefixes, onStep }: BatchOptions,
): Promise<Reply[]> {
  using batch = model.newCache(device, storage);
  const replies: Reply[] = [];
  for (const prompt of prompts) {
    using row = batch.makeEmptyBatch();
    const reused = (await prefixes?.restore(row, prompt)) ?? 0;
    batch.mergeRows([row]);
    replies.push({ prompt, reused, tokens: [], finished: false });
  }

  // The replies that are still in the batch, in the order of its rows.
  let active = replies;
  let inputs = replies.map(({ prompt, reused }) => prompt.slice(reused));
  for (;;) {
    const hidden = await model.forward(batch, inputs);
    const next = model.logits(hidden.map((row) => row[row.length - 1])).map(argmax);
    for (const [row, reply] of active.entries()) {
      reply.tokens.push(next[row]);
      reply.finished = model.stopTokens.has(next[row]) || reply.tokens.length >= maxTokens;
      if (reply.finished && prefixes) {
        using retired = batch.extractRow(row);
        await prefixes.insert(retired, [...reply.prompt, ...reply.tokens]);
      }
    }
    onStep?.(replies);

    const keep = [...active.keys()].filter((row) => !active[row].finished);
    if (keep.length === 0) return replies;
    if (keep.length < active.length) batch.filterRows(keep);
    active = keep.map((row) => active[row]);
    inputs = keep.map((row) => [next[row]]);
  }
}
