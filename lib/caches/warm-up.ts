// Builds the kernels that layers will need, before the first request has to wait for them.

import type { Stack } from '../sequence/stack';
import * as check from '../util/check';
import { expected } from '../util/errors';

/** The options of `Cache.warmUp`. */
export interface WarmUpOptions {
  /** How many heads the queries of `attend` will have. */
  queryHeads: number;
}

export async function warmUp({ context, layers }: Stack, options: unknown): Promise<void> {
  const given = check.options('options', options, ['queryHeads']);
  const queryHeads = check.integer('queryHeads', given.queryHeads, 1, 2 ** 16);
  const specs = layers
    .map(({ spec }) => spec)
    .filter(({ signature }) => /^(kv:(full|sliding|chunked|mla)|exact)/.test(signature));
  for (const { planes } of specs) {
    if (queryHeads % planes[0].heads === 0) continue;
    const what = `a multiple of the ${planes[0].heads} KV heads`;
    throw expected('queryHeads', what, queryHeads, 'ERR_SHAPE_MISMATCH');
  }
  // One at a time, so that layers of the same kind find their kernels built.
  for (const { planes, hasHeads } of specs) {
    context.driver.assertUsable();
    await context.driver.prepare(planes, !hasHeads, queryHeads);
  }
}
