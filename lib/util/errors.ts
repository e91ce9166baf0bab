import { inspect, types } from 'node:util';
import { printable } from './printable';

/** Why a call was refused. `docs/errors.md` gives the remedy for each. */
export type ErrorCode =
  | 'ERR_INVALID_ARGUMENT'
  | 'ERR_SHAPE_MISMATCH'
  | 'ERR_OUT_OF_RANGE'
  | 'ERR_CAPACITY'
  | 'ERR_OUT_OF_MEMORY'
  | 'ERR_DISPOSED'
  | 'ERR_STATE'
  | 'ERR_INCOMPATIBLE'
  | 'ERR_CORRUPT'
  | 'ERR_UNSUPPORTED'
  | 'ERR_DEVICE'
  | 'ERR_IO';

/** The numbers behind an error, for a program to act on. Each is present where it applies. */
export interface ErrorDetails {
  /** With `ERR_OUT_OF_MEMORY`: the bytes that the call would have taken. */
  readonly neededBytes?: number;
  /** With `ERR_OUT_OF_MEMORY`: the bytes that were free or evictable, and not promised. */
  readonly availableBytes?: number;
  /** With `ERR_CAPACITY`: the row that would have grown too long. */
  readonly row?: number;
  /** With `ERR_CAPACITY`: the most tokens that the row could have had. */
  readonly bound?: number;
}

/**
 * The one error class of the package. Unless its code is `ERR_DEVICE`, the call that threw it has
 * changed nothing.
 *
 * @example
 * ```ts
 * try {
 *   cache.initialize(1, 10);
 *   cache.append(ones(1, 11, 2, 64), ones(1, 11, 2, 64));
 * } catch (error) {
 *   if (!(error instanceof MetalKVError)) throw error;
 *   console.log(error.code, error.details); // ERR_CAPACITY { row: 0, bound: 10 }
 * }
 * ```
 */
export class MetalKVError extends Error {
  /** The same for every code. */
  override readonly name = 'MetalKVError';
  /** Numbers for a program. It is empty for most codes. */
  declare readonly details: ErrorDetails;

  constructor(
    /** Why the call was refused. */
    readonly code: ErrorCode,
    message: string,
    options?: { cause?: unknown; details?: ErrorDetails },
  ) {
    super(printable(message), options);
    this.details = options?.details ?? {};
  }
}

/** A value as an error message shows it: on one line, and short whatever its size. */
export function show(value: unknown): string {
  const isObject = typeof value === 'object' && value !== null && !types.isProxy(value);
  return inspect(value, {
    // A handle is known by its class, and its insides are of no help.
    depth: isObject && Symbol.dispose in value ? -1 : 1,
    maxArrayLength: 8,
    maxStringLength: 80,
    breakLength: Infinity,
    compact: true,
    customInspect: false,
  });
}

/** The error for "Expected `what` for `name`, received `value`". */
export function expected(
  name: string,
  what: string,
  value: unknown,
  code: ErrorCode = 'ERR_INVALID_ARGUMENT',
): MetalKVError {
  return new MetalKVError(code, `Expected ${what} for ${name}, received ${show(value)}`);
}

/** The message of anything thrown. Errors from another realm fail `instanceof Error`. */
export function messageOf(error: unknown): string {
  const message = (error as { message?: unknown } | null)?.message;
  return typeof message === 'string' ? message : show(error);
}

export function hasCode(error: unknown, code: string): boolean {
  return (error as { code?: unknown } | null)?.code === code;
}
