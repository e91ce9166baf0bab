import { Transaction } from '../memory/transaction';
import { FORWARD } from '../sequence/activity';
import { type Mask, maskOf } from '../sequence/view';
import * as check from '../util/check';
import { stackOf } from './cache';
import { checkFetch, type Fetched, type FetchOptions, planFetch } from './fetch';
import { LayerCache, layerOf } from './layer-cache';

/** The options of `makeMask`. */
export interface MaskOptions {
  /** A window to apply on top of the cache's own. */
  window?: number;
}

/** A cache with a value for each token, in one or more planes. */
export abstract class TokenCache<Tensors> extends LayerCache {
  /**
   * Copies of what it holds, as `[batch, width, …]` in time order, padded with zeros on the left.
   * Throws `ERR_STATE` if it holds nothing.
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

  /** Like `fetch`, for one row and without padding. */
  fetchRow(row: number, options?: FetchOptions<Tensors>): Fetched<Tensors> {
    const request = checkFetch(this, options);
    const sources = stackOf(this).layers.map((layer) => {
      const rows = [layer.rows[check.index('row', row, layer.rows.length)]];
      return { layer, rows, counters: { spec: layer.spec, activity: layer.activity, rows } };
    });
    return Transaction.run((tx) => planFetch(sources, request, tx));
  }

  /**
   * Which columns of `fetch({ queries })` each of the last `queries` columns sees. Ask after the
   * append. A padding query sees one column, so that a softmax over it stays finite.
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
