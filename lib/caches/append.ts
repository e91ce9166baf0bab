// What the caches with a value for each token do with the inputs of an append.

import { denseOf, type Input, tokensOf } from '../device/input';
import type { Dense } from '../device/packet';
import { assertAppendable } from '../sequence/activity';
import type { Layer } from '../sequence/layer';
import { transact } from '../sequence/placement';
import { forecast, planAppend } from '../sequence/write';
import { expected } from '../util/errors';
import { stackOf } from './cache';
import { checkFetch, type Fetched, planFetch } from './fetch';
import { type LayerCache, layerOf } from './layer-cache';

/**
 * What an append takes. A bare `Float32Array` needs no shape: the number of its tokens follows from
 * its length and the cache's batch size.
 */
export type AppendInput = Input | Float32Array;

/**
 * @internal Checks an input for each plane against the plane's sizes. A `batchSize` of 0 allows any
 * number of rows.
 */
export function tensorsOf(
  { context, spec: { planes } }: Layer,
  inputs: readonly unknown[],
  batchSize: number,
  tokens?: number,
): Dense[] {
  const operands = planes.map((plane, i) => tokensOf(context, inputs[i], plane, batchSize || 1));
  const tensors = new Array<Dense>(planes.length);
  for (let i = 0; i < planes.length; i++) {
    const { heads, dim } = planes[i];
    const rows = i > 0 ? tensors[0].rows : batchSize || undefined;
    const columns = i > 0 ? tensors[0].columns : tokens;
    tensors[i] = denseOf(operands[i], { rows, columns, heads, dim });
  }
  return tensors;
}

function appendable(cache: LayerCache, inputs: readonly unknown[]): Dense[] {
  const layer = layerOf(cache);
  const { activity } = layer;
  const tensors =
    activity.kind === 'step'
      ? tensorsOf(layer, inputs, 1, activity.layout.tokens)
      : tensorsOf(layer, inputs, layer.rows.length);
  // A getter on an input may have disposed the cache.
  assertAppendable(layerOf(cache).activity);
  return tensors;
}

/** @internal */
export function append(cache: LayerCache, inputs: readonly unknown[], stray: unknown): void {
  if (stray !== undefined) {
    const what =
      'nothing (it has no options; a layout or dtype goes beside the data of each input)';
    throw expected('the last argument of append()', what, stray);
  }
  const tensors = appendable(cache, inputs);
  const { layers } = stackOf(cache);
  transact(layers, (tx) => {
    for (const layer of layers) planAppend(layer, layer.planRows(tensors[0].rows, tx), tensors, tx);
  });
}

/**
 * @internal Plans the fetch for the rows as they will be after the append. Both are then one
 * transaction, so a fetch that runs out of memory undoes the append.
 */
export function appendAndFetch<Tensors>(
  cache: LayerCache,
  inputs: readonly unknown[],
  options: unknown,
): Fetched<Tensors> {
  const request = checkFetch(cache, options);
  const tensors = appendable(cache, inputs);
  const { layers } = stackOf(cache);
  const { columns } = tensors[0];
  return transact(layers, (tx) => {
    const sources = layers.map((layer) => {
      const rows = layer.planRows(tensors[0].rows, tx);
      planAppend(layer, rows, tensors, tx);
      return { layer, rows, counters: forecast(layer, rows, columns) };
    });
    const queries = request.queries ?? (columns || undefined);
    return planFetch(sources, { ...request, queries }, tx);
  });
}
