// Choosing tokens: from the model's scores, and as guesses before it has run.

/** How many of the last tokens must have come before, for what followed them then to be a draft. */
const MATCH_TOKENS = 3;

export function argmax(logits: Float32Array): number {
  let best = 0;
  for (let i = 1; i < logits.length; i++) if (logits[i] > logits[best]) best = i;
  return best;
}

/** Draws from the softmax of `logits / temperature`, over the whole vocabulary. */
export function sample(logits: Float32Array, temperature: number, random = Math.random): number {
  const best = argmax(logits);
  if (temperature === 0) return best;
  const totals = new Float64Array(logits.length);
  let total = 0;
  for (let i = 0; i < logits.length; i++) {
    totals[i] = total += Math.exp((logits[i] - logits[best]) / temperature);
  }
  const drawn = random() * total;
  return totals.findIndex((sum) => sum > drawn);
}

/** Prompt lookup: guesses up to `count` tokens, from the last time that the text ended as it does. */
export function lookUpDraft(tokens: readonly number[], count: number): number[] {
  const ending = tokens.slice(-MATCH_TOKENS);
  for (let end = tokens.length - 1; count > 0 && end >= MATCH_TOKENS; end--) {
    const matches = ending.every((token, i) => token === tokens[end - MATCH_TOKENS + i]);
    if (matches) return tokens.slice(end, end + count);
  }
  return [];
}
