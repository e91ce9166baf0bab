// Whether a model still finds a fact that lies far behind its exact tokens.

import type { Cache, Model } from '../../examples/server/decoder/model.ts';
import type { ChatTokenizer } from '../../examples/server/decoder/tokenizer.ts';
import { argmax } from '../../examples/server/sampling.ts';
import { read } from './read';

export const RECALL_HEADINGS = ['Codes recalled', 'Loss a code (nats)'];

const PLACES = (
  'harbour library bakery tower garden museum station bridge ' +
  'cellar market stable chapel mill theatre prison orchard'
).split(' ');

const questionOf = (place: string): string => `\nThe secret code of the ${place} is`;
const codeOf = (index: number): string =>
  ` ${20 + 5 * index}${10_000 + (((index + 1) * 48_271) % 90_000)}`;
/** A small model mixes the places up, even in f32. So a question ends with a space and two digits. */
const CUE_TOKENS = 3;

/**
 * Spreads a code of seven digits for each place over the first half of the text, and asks for each
 * after the whole of it. A code counts as recalled if greedy decoding would give the other five.
 */
export async function recall(
  model: Model,
  tokenizer: ChatTokenizer,
  cache: Cache,
  text: number[],
): Promise<string[]> {
  const spacing = Math.floor(text.length / 2 / PLACES.length);
  const withFacts = PLACES.flatMap((place, i) => [
    ...text.slice(i * spacing, (i + 1) * spacing),
    ...tokenizer.encode(`${questionOf(place)}${codeOf(i)}.\n`),
  ]);
  const tokens = [...withFacts, ...text.slice(PLACES.length * spacing)].slice(0, text.length);
  await read(model, cache, tokens, Infinity);

  let [recalled, loss] = [0, 0];
  for (const [i, place] of PLACES.entries()) {
    const code = tokenizer.encode(codeOf(i));
    const question = [...tokenizer.encode(questionOf(place)), ...code.splice(0, CUE_TOKENS)];
    using branch = cache.fork();
    const asked = [...question, ...code.slice(0, -1)];
    const predictions = await read(model, branch, asked, question.length - 1);
    if (code.every((token, at) => argmax(predictions[at]) === token)) recalled++;
    loss -= code.reduce((sum, token, at) => sum + predictions[at][token], 0);
  }
  return [`${recalled} of ${PLACES.length}`, (loss / PLACES.length).toFixed(2)];
}
