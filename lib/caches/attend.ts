// Attention over keys and values: its options, and what the device is asked for.

import { types } from 'node:util';
import type { Context } from '../device/context';
import type { ExactView, View } from '../device/driver';
import type { FloatType } from '../device/dtype';
import { assertLive } from '../device/handle';
import { denseOf, flatDenseOf, type Input, type Operand, operandOf } from '../device/input';
import type { Dense } from '../device/packet';
import type { Tensor } from '../device/tensor';
import type { Rope } from '../models/rope';
import type { Layer } from '../sequence/layer';
import { viewOf } from '../sequence/view';
import * as check from '../util/check';
import { expected } from '../util/errors';
import { stackOf } from './cache';
import type { LayerCache } from './layer-cache';
import { checkResultType, queriesOf, runQuery, sizesOfQueries } from './query';
import { checkRope } from './rope';

/** The options of `KVCache.attend`. */
export interface AttendOptions {
  /** Multiplies each dot product. Default: `1 / sqrt(headDim)`. */
  scale?: number | undefined;
  /** Turns each logit `x` into `softcap * tanh(x / softcap)`, as in Gemma 2. */
  softcap?: number | undefined;
  /**
   * As in gpt-oss: an f32 logit for each query head, which joins its softmax with a value of zero.
   */
  sinkLogits?: Input | Float32Array | Float64Array | readonly number[] | undefined;
  /**
   * ALiBi: an f32 slope for each query head. The query at position `p` adds `slope * (j - p)` to
   * the logit of position `j`.
   */
  alibiSlopes?: Input | Float32Array | Float64Array | readonly number[] | undefined;
  /**
   * For a window with sinks: how RoPE has turned the keys and queries. Each query then sees the
   * sinks as if they stood right before its window. Otherwise they drift ever further away, and the
   * model breaks down in a long chat. Stored keys do not change, and without sinks it has no
   * effect.
   */
  rope?: Rope | null | undefined;
  /**
   * Ignores the step's `bidirectional` spans, for a model that has them in only some layers.
   * Default false.
   */
  causal?: boolean | undefined;
  /** The type of the result, which is rounded once. Default `'f32'`. */
  dtype?: FloatType | undefined;
  /** A tensor of the result's shape and type to fill, in place of a new one. */
  out?: Tensor | undefined;
}

const OPTIONS = [
  'scale',
  'softcap',
  'sinkLogits',
  'alibiSlopes',
  'rope',
  'causal',
  'dtype',
  'out',
] as const;

/** @internal */
export function attend(cache: LayerCache, queries: unknown, options: unknown): Tensor {
  const { layers, context } = stackOf(cache);
  const layer = layers[0];
  const { planes, retention } = layer.spec;
  const keys = planes[0];
  const given = check.options('options', options, OPTIONS);
  const scale =
    given.scale === undefined ? 1 / Math.sqrt(keys.dim) : check.finite('scale', given.scale);
  const softcap = checkSoftcap(given.softcap);
  const dtype = checkResultType(given.dtype);
  const rope = (given.rope ?? null) === null ? undefined : checkRope('rope', given.rope, keys);
  const causal = check.boolean('causal', given.causal ?? false);
  const operand = queriesOf(layer, 'queries', queries, keys.dim);
  const logits = perHead(context, 'sinkLogits', given.sinkLogits);
  const slopes = perHead(context, 'alibiSlopes', checkSlopes(given.alibiSlopes));
  assertLive(cache);
  const dense = denseOf(operand, sizesOfQueries(layer, keys.dim));
  const { heads } = dense;
  if (heads % keys.heads !== 0) {
    const what = `a multiple of kvHeads, ${keys.heads},`;
    throw expected('the heads of queries', what, heads, 'ERR_SHAPE_MISMATCH');
  }
  const { window, sinks, stride } = retention;
  const sinksHaveDrifted = sinks > 0 && layer.offset > sinks + window;
  return runQuery(layer, {
    inputs: [
      dense,
      logits && flatDenseOf(logits, [heads], 1),
      slopes && flatDenseOf(slopes, [heads], 1),
    ],
    heads,
    dim: planes[1].dim,
    dtype,
    out: given.out,
    run(inputs, out, view) {
      const attention = {
        planes,
        queries: [inputs[0] as Dense],
        out,
        scale,
        softcap,
        window: retention.forgets ? window : 0,
        sinks,
        stride,
        sinkLogits: inputs[1],
        alibiSlopes: inputs[2],
        sinkRope: sinksHaveDrifted ? rope : undefined,
        exact: layers.length > 1 ? exactViewOf(layers[1], out.columns) : undefined,
      };
      context.driver.attend(attention, causal ? withoutSpans(view) : view);
    },
  });
}

function checkSoftcap(given: unknown): number {
  if (given === undefined) return 0;
  const softcap = check.finite('softcap', given);
  if (softcap < 1e-30) throw expected('softcap', 'a positive number', softcap);
  return softcap;
}

function checkSlopes(given: unknown): unknown {
  const isList = Array.isArray(given) || types.isTypedArray(given);
  return isList ? check.list('alibiSlopes', given, check.finite) : given;
}

/** An optional f32 for each query head. */
function perHead(context: Context, name: string, given: unknown): Operand | undefined {
  if (given === undefined) return undefined;
  const isBare = Array.isArray(given) || types.isFloat32Array(given) || types.isFloat64Array(given);
  const operand = operandOf(context, name, isBare ? { data: given, shape: [given.length] } : given);
  check.oneOf(`the dtype of ${name}`, operand.dtype, ['f32']);
  return operand;
}

function withoutSpans({ runs, rows }: View): View {
  return { runs: runs.map((run) => ({ ...run, spans: undefined })), rows };
}

function exactViewOf(copies: Layer, queries: number): ExactView {
  const { planes, retention } = copies.spec;
  const from = copies.rows.map(({ floor }) => floor);
  return { tokens: retention.window, planes, from, rows: viewOf(copies, queries).rows };
}
