import * as check from '../util/check';
import { expected } from '../util/errors';
import type { Fields } from './parse';

/** Far more than any model has, and few enough to list. */
const MAX_LAYERS = 65_536;

/** A decoder's config over its family's defaults. Errors name the key as the file has it. */
export class Settings {
  /**
   * @param path - Where the fields are in the file, such as `config.text_config`.
   * @param defaults - For omitted keys only. A key that is `null` stays unset.
   * @param spellings - The family's own name for a key, where it has one.
   */
  constructor(
    private readonly path: string,
    private readonly fields: Fields,
    private readonly defaults: Fields,
    private readonly spellings: Readonly<Record<string, string>> = {},
  ) {}

  get layerCount(): number {
    const key = 'num_hidden_layers';
    return check.integer(this.nameOf(key), this.get(key), 1, MAX_LAYERS);
  }

  nameOf(key: string): string {
    return `${this.path}.${this.#spell(key)}`;
  }

  /** Undefined if it is unset. */
  get(key: string): unknown {
    const value = this.fields[this.#spell(key)];
    return value === undefined ? this.defaults[key] : (value ?? undefined);
  }

  has(key: string): boolean {
    return this.get(key) !== undefined;
  }

  /** Whether the family has a default for it. */
  isKnown(key: string): boolean {
    return key in this.defaults;
  }

  integer(key: string, min = 1): number {
    return check.integer(this.nameOf(key), this.get(key), min);
  }

  flag(key: string): boolean {
    return check.boolean(this.nameOf(key), this.get(key) ?? false);
  }

  /** The key's list, which has an item for each layer. */
  perLayer<T>(key: string, item: (name: string, value: unknown) => T, value = this.get(key)): T[] {
    const name = this.nameOf(key);
    const items = check.list(name, value, item);
    if (items.length === this.layerCount) return items;
    const what = `${this.layerCount}, as in ${this.nameOf('num_hidden_layers')},`;
    throw expected(`the length of ${name}`, what, items.length);
  }

  #spell(key: string): string {
    return this.fields[key] === undefined ? (this.spellings[key] ?? key) : key;
  }
}
