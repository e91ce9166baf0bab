import { Transaction } from '../memory/transaction';
import { FORWARD } from '../sequence/activity';
import { type Mask, maskOf } from '../sequence/view';
import * as check from '../util/check';
import { stackOf } from './cache';
import { checkFetch, type Fetched, type FetchOptions, planFetch } from './fetch';
import { LayerCache, layerOf } from './layer-cache';

/** The options of `makeMask`. */
export interface MaskOptions {
  /**
   * Hides all but each query's last so many positions, besides what the cache's own window hides.
   */
  window?: number | undefined;
}

/**
 * The base class of the caches that keep something for each token: `KVCache`, `MLACache` and
 * `HiddenCache`. `Tensors` is what they fetch.
 *
 * @example
 * ```ts
 * console.log(cache instanceof TokenCache); // true
 * ```
 */
export abstract class TokenCache<Tensors> extends LayerCache {
  /**
   * Copies the tokens out, into tensors of `[batch, width, …]` that the caller owns. `width` is the
   * most that one row gives, and shorter rows are padded with zeros on the left. Tokens are in the
   * order of their positions; a window gives its sinks and then its window. It throws `ERR_STATE`
   * if the cache is empty. `attend` needs no fetch.
   *
   * @example
   * ```ts
   * using all = cache.fetch({ layout: 'BHTD' });
   * console.log(all.keys.shape, all.leftPad); // [ 1, 2, 10, 64 ] [ 0 ]
   * ```
   */
  fetch(options?: FetchOptions<Tensors>): Fetched<Tensors> {
    const request = checkFetch(this, options);
    const sources = stackOf(this).layers.map((layer) => ({
      layer,
      rows: layer.rows,
      counters: layer,
    }));
    return Transaction.run((tx) => planFetch(sources, request, tx));
  }

  /**
   * Like `fetch`, for one row, and so without padding.
   *
   * @example
   * ```ts
   * using tail = cache.fetchRow(0, { start: 7 });
   * console.log(tail.values.shape); // [ 1, 3, 2, 64 ]
   * ```
   */
  fetchRow(row: number, options?: FetchOptions<Tensors>): Fetched<Tensors> {
    const request = checkFetch(this, options);
    const sources = stackOf(this).layers.map((layer) => {
      const rows = [layer.rows[check.index('row', row, layer.rows.length)]];
      return { layer, rows, counters: { spec: layer.spec, activity: layer.activity, rows } };
    });
    return Transaction.run((tx) => planFetch(sources, request, tx));
  }

  /**
   * The attention mask, for an engine that computes attention itself. It says which columns of
   * `fetch({ queries })` each of the last `queries` tokens sees, so ask after appending them. A
   * query that is padding sees the first column, so that a softmax over it stays finite.
   *
   * @example
   * ```ts
   * const mask = cache.makeMask(2);
   * console.log(mask.shape, mask.data.join('')); // [ 1, 2, 10 ] 11111111101111111111
   * ```
   */
  makeMask(queries: number, options?: MaskOptions): Mask {
    check.integer('queries', queries, 1);
    const { window } = check.options('options', options, ['window']);
    const limit = window === undefined ? Infinity : check.integer('window', window, 1);
    const layer = layerOf(this);
    layer.assertCan('make a mask', FORWARD);
    return maskOf(layer, queries, limit);
  }
}
