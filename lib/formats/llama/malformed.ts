import type { Source, Steps } from './steps';

/** The bytes do not fit a layout. Of several guesses, the one with most `records` read was best. */
export class Malformed extends Error {
  constructor(
    message: string,
    readonly records = 0,
  ) {
    super(message);
  }
}

export function cutShort(what: string, source: Source): string {
  return `it is cut short: ${what} does not fit in its ${source.size} bytes`;
}

/** Returns a `Malformed` that `steps` throw. */
export function* orMalformed<T>(steps: Steps<T>): Steps<T | Malformed> {
  try {
    return yield* steps;
  } catch (error) {
    if (error instanceof Malformed) return error;
    throw error;
  }
}
