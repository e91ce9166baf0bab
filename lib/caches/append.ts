// What the caches with a value for each token do with the inputs of an append.

import { denseOf, type Input, tokensOf } from '../device/input';
import type { Dense } from '../device/packet';
import { Transaction } from '../memory/transaction';
import { OPEN_ENDED } from '../sequence/activity';
import type { Layer } from '../sequence/layer';
import { forecast, planAppend } from '../sequence/write';
import { checkFetch, type Fetched, planFetch } from './fetch';
import { type LayerCache, layerOf } from './layer-cache';

/** What an append takes. A bare `Float32Array` holds as many tokens as its length says. */
export type AppendInput = Input | Float32Array;

/** @internal An input for each plane, checked against it and against `batchSize` unless that is 0. */
export function tensorsOf(
  { context, spec: { planes } }: Layer,
  inputs: readonly unknown[],
  batchSize: number,
): Dense[] {
  const operands = planes.map((plane, i) => tokensOf(context, inputs[i], plane, batchSize || 1));
  let rows = batchSize || undefined;
  let columns: number | undefined;
  return planes.map(({ heads, dim }, i) => {
    const dense = denseOf(operands[i], { rows, columns, heads, dim });
    ({ rows, columns } = dense);
    return dense;
  });
}

function appendable(cache: LayerCache, inputs: readonly unknown[]): Dense[] {
  const layer = layerOf(cache);
  const tensors = tensorsOf(layer, inputs, layer.rows.length);
  // A getter on an input may have disposed the cache.
  layerOf(cache).assertCan('append', OPEN_ENDED);
  return tensors;
}

/** @internal */
export function append(cache: LayerCache, inputs: readonly unknown[]): void {
  const tensors = appendable(cache, inputs);
  const layer = layerOf(cache);
  Transaction.run((tx) => planAppend(layer, layer.planRows(tensors[0].rows, tx), tensors, tx));
}

/** @internal The fetch is planned against a forecast, so that its failure undoes the append. */
export function appendAndFetch<Tensors>(
  cache: LayerCache,
  inputs: readonly unknown[],
  options: unknown,
): Fetched<Tensors> {
  const request = checkFetch(cache, options);
  const tensors = appendable(cache, inputs);
  const layer = layerOf(cache);
  const { columns } = tensors[0];
  return Transaction.run((tx) => {
    const rows = layer.planRows(tensors[0].rows, tx);
    planAppend(layer, rows, tensors, tx);
    const queries = request.queries ?? (columns || undefined);
    return planFetch(layer, rows, forecast(layer, rows, columns), { ...request, queries }, tx);
  });
}
