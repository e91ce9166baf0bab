import * as check from '../util/check';
import { expected } from '../util/errors';
import type { Fields } from './parse';

/** Far more than any model has, and few enough to list. */
export const MAX_LAYERS = 65_536;

/** For some of the usual keys, another key to read. */
export type Spellings = Readonly<Record<string, string>>;

/** The value under a key, whose dots lead into objects and lists: `block_configs.3.attention`. */
function valueAt(fields: Fields, key: string): unknown {
  let value: unknown = fields;
  for (const step of key.split('.')) {
    if (typeof value !== 'object' || value === null) return undefined;
    value = (value as Fields)[step];
  }
  return value;
}

/** A decoder's config over its family's defaults. Errors name the key as the file has it. */
export class Settings {
  /**
   * @param path - Where the fields are in the file, such as `config.text_config`.
   * @param defaults - For omitted keys only. A key that is `null` stays unset.
   * @param spellings - The family's own name for a key, which is read if the usual one is omitted.
   * @param redirects - What one layer reads in place of a key.
   * @param defaultsUsed - Gets each default that is read, under its key.
   */
  constructor(
    private readonly path: string,
    private readonly fields: Fields,
    private readonly defaults: Fields,
    private readonly spellings: Spellings = {},
    private readonly redirects: Spellings = {},
    readonly defaultsUsed = new Map<string, unknown>(),
  ) {}

  get layerCount(): number {
    return this.integer('num_hidden_layers', 1, MAX_LAYERS);
  }

  /** The settings of a layer that reads other keys in place of some. Later redirects win. */
  redirect(keys: Spellings): Settings {
    const { path, fields, defaults, spellings, redirects, defaultsUsed } = this;
    const all = { ...redirects, ...keys };
    return new Settings(path, fields, defaults, spellings, all, defaultsUsed);
  }

  isRedirected(key: string): boolean {
    return key in this.redirects;
  }

  nameOf(key: string): string {
    return `${this.path}.${this.#spell(key)}`;
  }

  /** What the file itself has: undefined if it omits the key, and `null` if it says so. */
  stated(key: string): unknown {
    return valueAt(this.fields, this.#spell(key));
  }

  /** Undefined if it is unset. */
  get(key: string): unknown {
    const stated = this.stated(key);
    if (stated !== undefined) return stated ?? undefined;
    const fallback = valueAt(this.defaults, this.redirects[key] ?? key);
    if (fallback !== undefined) this.defaultsUsed.set(this.#spell(key), fallback);
    return fallback;
  }

  has(key: string): boolean {
    return this.get(key) !== undefined;
  }

  /** Whether the family reads it, which it shows by a default or a spelling. */
  isKnown(key: string): boolean {
    const { defaults, spellings } = this;
    return key in defaults || key in spellings || Object.values(spellings).includes(key);
  }

  integer(key: string, min = 1, max?: number): number {
    return check.integer(this.nameOf(key), this.get(key), min, max);
  }

  /** Like `integer`, for a key whose default follows from other keys. */
  integerOr(key: string, fallback: () => number): number {
    return this.has(key) ? this.integer(key) : fallback();
  }

  positive(key: string): number {
    const value = check.finite(this.nameOf(key), this.get(key));
    if (value > 0) return value;
    throw expected(this.nameOf(key), 'a positive number', value);
  }

  flag(key: string): boolean {
    return check.boolean(this.nameOf(key), this.get(key) ?? false);
  }

  /** How many items the key's list has, or letters its string. */
  lengthOf(key: string): number {
    const [name, items] = [this.nameOf(key), this.get(key)];
    if (!Array.isArray(items) && typeof items !== 'string') throw expected(name, 'an array', items);
    return check.integer(`the length of ${name}`, items.length, 0, MAX_LAYERS);
  }

  /** One layer's item of a list that starts again at its end. */
  inTurn<T>(key: string, layer: number, item: (name: string, value: unknown) => T): T {
    const index = layer % Math.max(this.lengthOf(key), 1);
    return item(`${this.nameOf(key)}[${index}]`, (this.get(key) as ArrayLike<unknown>)[index]);
  }

  /** One layer's item of a list with an item for each layer, and perhaps for those that draft. */
  ofLayer<T>(key: string, layer: number, item: (name: string, value: unknown) => T): T {
    const extra = this.lengthOf(key) - this.layerCount;
    if (extra === 0 || (extra > 0 && extra === this.stated('num_nextn_predict_layers'))) {
      return this.inTurn(key, layer, item);
    }
    const what = `${this.layerCount}, as in ${this.nameOf('num_hidden_layers')},`;
    throw expected(`the length of ${this.nameOf(key)}`, what, this.lengthOf(key));
  }

  #spell(usual: string): string {
    const key = this.redirects[usual] ?? usual;
    return valueAt(this.fields, key) === undefined ? (this.spellings[key] ?? key) : key;
  }
}
