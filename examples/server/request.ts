// The part of OpenAI's chat request that this server honours. It refuses the rest by name.

import { z } from 'zod';

/** A refusal, with its HTTP status. */
export class RequestError extends Error {
  constructor(
    readonly status: number,
    message: string,
  ) {
    super(message);
  }
}

const textParts = z
  .array(z.object({ type: z.literal('text'), text: z.string() }))
  .transform((parts) => parts.map(({ text }) => text).join(''));

const message = z.object({
  role: z
    .enum(['system', 'developer', 'user', 'assistant'])
    .transform((role) => (role === 'developer' ? 'system' : role)),
  content: z.union([z.string(), textParts], 'Expected text'),
});

const stop = z.string().min(1);

const chatRequest = z.strictObject({
  messages: z.array(message).min(1),
  // The server has one model, and answers with its name.
  model: z.string().nullish(),
  max_tokens: z.int().min(1).nullish(),
  max_completion_tokens: z.int().min(1).nullish(),
  temperature: z.number().min(0).max(2).nullish(),
  stop: z.union([stop.transform((one) => [one]), z.array(stop).max(4)]).nullish(),
  stream: z.boolean().nullish(),
  stream_options: z.object({ include_usage: z.boolean().nullish() }).nullish(),
  // Requests share prefixes only under the same salt.
  cache_salt: z.string().nullish(),
  // Clients send these unasked. They are taken at the value that does nothing.
  user: z.string().nullish(),
  n: z.literal(1).nullish(),
  top_p: z.literal(1).nullish(),
  frequency_penalty: z.literal(0).nullish(),
  presence_penalty: z.literal(0).nullish(),
});

export type ChatRequest = z.output<typeof chatRequest>;

export function parseChatRequest(body: string): ChatRequest {
  let json: unknown;
  try {
    json = JSON.parse(body);
  } catch (error) {
    throw new RequestError(400, `The body is not JSON: ${(error as Error).message}`);
  }
  const { data, error } = chatRequest.safeParse(json);
  if (data) return data;
  const [{ path, message }] = error.issues;
  throw new RequestError(400, `${path.join('.') || 'The request'}: ${message}`);
}
