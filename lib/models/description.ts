import { MAX_WIDTH, type Plane } from '../device/dtype';
import { FullRetention, type Retention } from '../sequence/retention';
import type { LayerSpec } from '../sequence/spec';
import * as check from '../util/check';
import { expected } from '../util/errors';

/** One layer, as its constructor's options say it. It needs no device. */
export interface Description<Options extends object = object> {
  readonly spec: LayerSpec;
  /** A second layer, with unquantized copies of the latest tokens. */
  readonly exact?: LayerSpec;
  /** Checked, and with their defaults. They are plain JSON. */
  readonly options: Options;
}

/** The layers that a description takes: its own, and that of its exact copies. */
export function specsOf({ spec, exact }: Description): LayerSpec[] {
  return exact ? [spec, exact] : [spec];
}

/** The spec of a layer on pages, which by default keeps every token. */
export function pagedSpec(
  signature: string,
  planes: readonly Plane[],
  maxTokens = Infinity,
  retention: Retention = new FullRetention(),
): LayerSpec {
  return { signature, planes, retention, maxTokens, contiguous: false };
}

/** The `maxTokens` option, which reads back as `undefined` when it is not set. */
export function checkMaxTokens(value: unknown): number | undefined {
  return value === undefined ? undefined : check.integer('maxTokens', value, 1);
}

/** Throws if a token is larger than the kernels can address. */
export function checkWidths({ planes }: LayerSpec): void {
  for (const { name, heads, dim } of planes) {
    if (heads * dim <= MAX_WIDTH) continue;
    throw expected(name, 'at most 2^28 values a token', heads * dim, 'ERR_OUT_OF_RANGE');
  }
}
