import { createHash } from 'node:crypto';
import * as check from '../util/check';
import { expected } from '../util/errors';
import { type Medium, Passage } from './passage';
import { checkTokens } from './tokens';

/** Positions of a prompt that stand for an image or a sound. */
export interface MediaSpan {
  /** Its first position. */
  start: number;
  /** The position after its last. */
  end: number;
  /** Equal only for equal content, as a hash of the file is. */
  id: string;
}

/** What, besides its tokens, decides a prompt's state. */
export interface PromptOptions {
  /** Prompts share state only under the same salt, such as the name of a tenant or an adapter. */
  salt?: string | undefined;
  /** Prompts share what comes before the first of these that differs. Reuse never ends inside one. */
  media?: readonly MediaSpan[] | undefined;
}

/** How much of a prompt is known. */
export interface PrefixMatch {
  /** How many leading tokens equal those of a stored prompt. */
  matched: number;
  /** How many of them `restore` would reuse. */
  reusable: number;
}

/** @internal All that must be equal for two prompts to share state, besides the geometry. */
export interface Prompt {
  readonly namespace: string;
  readonly salt: string | undefined;
  /** From position 0. */
  readonly passage: Passage;
}

const MAX_MEDIA = 16384;
const MAX_ID_LENGTH = 4096;

/** @internal */
export function checkPrompt(
  namespace: string,
  tokens: unknown,
  { salt, media = [] }: Partial<Record<keyof PromptOptions, unknown>>,
): Prompt {
  const ids = checkTokens(tokens);
  return {
    namespace,
    salt: salt === undefined ? undefined : check.string('salt', salt),
    passage: new Passage(0, ids, checkMedia(media, ids)),
  };
}

/** @internal Like `check.list`, but a list that is too long is refused before it is read. */
export function checkShortList<T>(
  name: string,
  value: unknown,
  most: number,
  item: (name: string, value: unknown) => T,
): T[] {
  const length = (value as ArrayLike<unknown> | null)?.length ?? 0;
  if (length <= most) return check.list(name, value, item);
  throw expected(`the length of ${name}`, `at most ${most}`, length, 'ERR_OUT_OF_RANGE');
}

function checkMedia(value: unknown, tokens: Uint32Array): Medium[] {
  const spans = checkShortList('media', value, MAX_MEDIA, (name, span) =>
    checkSpan(name, span, tokens.length),
  ).sort((a, b) => a.start - b.start);
  return spans.map(({ start, end, id }, i) => {
    if (i > 0 && start < spans[i - 1].end) {
      throw expected('media', 'spans that do not overlap', spans.slice(i - 1, i + 1));
    }
    const hash = createHash('sha256').update(JSON.stringify(id));
    return { start, end, digest: hash.update(tokens.subarray(start, end)).digest('hex') };
  });
}

function checkSpan(name: string, value: unknown, tokens: number): MediaSpan {
  const given = check.options(name, value, ['start', 'end', 'id']);
  const start = check.index(`${name}.start`, given.start, tokens);
  const end = check.integer(`${name}.end`, given.end, start + 1);
  if (end > tokens) {
    const what = `at most ${tokens}, the length of tokens,`;
    throw expected(`${name}.end`, what, end, 'ERR_OUT_OF_RANGE');
  }
  const id = check.string(`${name}.id`, given.id);
  if (id.length <= MAX_ID_LENGTH) return { start, end, id };
  throw expected(
    `the length of ${name}.id`,
    `at most ${MAX_ID_LENGTH}`,
    id.length,
    'ERR_OUT_OF_RANGE',
  );
}
