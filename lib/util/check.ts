// Argument checks. Each returns the value with its type narrowed, or throws the contract's error.

import { expected, MetalKVError } from './errors';

/** A safe integer in `[min, max]`. */
export function integer(
  name: string,
  value: unknown,
  min = 0,
  max = Number.MAX_SAFE_INTEGER,
): number {
  if (typeof value === 'number' && Number.isSafeInteger(value) && value >= min && value <= max) {
    return value + 0; // -0 becomes 0
  }
  const range =
    max < Number.MAX_SAFE_INTEGER
      ? ` from ${min} to ${max}`
      : min > Number.MIN_SAFE_INTEGER
        ? ` of at least ${min}`
        : '';
  throw expected(name, `an integer${range}`, value);
}

export function signedInteger(name: string, value: unknown): number {
  return integer(name, value, Number.MIN_SAFE_INTEGER);
}

/** An integer in `[0, end)`. One outside it is `ERR_OUT_OF_RANGE`. */
export function index(name: string, value: unknown, end: number): number {
  const at = signedInteger(name, value);
  if (at >= 0 && at < end) return at;
  throw expected(name, `an integer in [0, ${end})`, value, 'ERR_OUT_OF_RANGE');
}

export function boolean(name: string, value: unknown): boolean {
  if (typeof value === 'boolean') return value;
  throw expected(name, 'a boolean', value);
}

export function string(name: string, value: unknown): string {
  if (typeof value === 'string') return value;
  throw expected(name, 'a string', value);
}

/** Not a list, a `Map`, a URL, or a promise that was not awaited. */
export function isPlainObject(value: unknown): value is Readonly<Record<string, unknown>> {
  return Object.prototype.toString.call(value) === '[object Object]';
}

export function oneOf<const T>(name: string, value: unknown, choices: readonly T[]): T {
  if (choices.includes(value as T)) return value as T;
  const list = choices.map((choice) => (typeof choice === 'string' ? `'${choice}'` : choice));
  throw expected(name, `one of ${list.join(', ')}`, value);
}

/** A private copy of an array or typed array, with each item checked. */
export function list<T>(
  name: string,
  value: unknown,
  item: (name: string, value: unknown) => T,
): T[] {
  const isList = Array.isArray(value) || (ArrayBuffer.isView(value) && 'length' in value);
  if (!isList) throw expected(name, 'an array', value);
  const items = value as ArrayLike<unknown>;
  const checked: T[] = [];
  try {
    while (checked.length < items.length) checked.push(item(name, items[checked.length]));
    return checked;
  } catch (error) {
    // Naming an item costs more than checking it, so the one that failed is checked again by name.
    item(`${name}[${checked.length}]`, items[checked.length]);
    throw error;
  }
}

/** An options object with no key outside `known`. `undefined` counts as `{}`. */
export function options<K extends string>(
  name: string,
  value: unknown,
  known: readonly K[],
): Partial<Record<K, unknown>> {
  if (value === undefined) return {};
  if (typeof value !== 'object' || !value || Array.isArray(value) || ArrayBuffer.isView(value)) {
    throw expected(name, 'an object', value);
  }
  for (const key in value) {
    if (!known.includes(key as K)) {
      throw new MetalKVError(
        'ERR_INVALID_ARGUMENT',
        `Unknown option '${key}' in ${name}; expected one of ${known.join(', ')}`,
      );
    }
  }
  return value;
}

/** One value, or a list of them. */
export function oneOrList<T>(
  name: string,
  value: unknown,
  item: (name: string, value: unknown) => T,
): T | T[] {
  return typeof value === 'object' && value !== null ? list(name, value, item) : item(name, value);
}

/** A number that f32 can hold. */
export function finite(name: string, value: unknown): number {
  if (typeof value === 'number' && Math.abs(value) <= 3.4e38) return value;
  throw expected(name, 'a finite number', value);
}

/** An optional `AbortSignal`. Throws its reason if it is aborted already. */
export function signal(value: unknown): AbortSignal | undefined {
  if (value === undefined) return undefined;
  if (!(value instanceof AbortSignal)) throw expected('signal', 'an AbortSignal', value);
  value.throwIfAborted();
  return value;
}

/** An optional function that is told a number. */
export function listener(name: string, value: unknown): ((value: number) => void) | undefined {
  if (value !== undefined && typeof value !== 'function') throw expected(name, 'a function', value);
  return value as ((value: number) => void) | undefined;
}

/** A computed size, unless it is too large to be exact. */
export function safeSize(what: string, bytes: number): number {
  if (Number.isSafeInteger(bytes)) return bytes;
  throw new MetalKVError('ERR_OUT_OF_RANGE', `The size of ${what} is past the safe integers`);
}
