// The part of OpenAI's chat request that this server honours. It refuses the rest by name.

import { z } from 'zod';

const MAX_CHOICES = 16;

/** A refusal, with its HTTP status, a code for programs, and the field at fault if one is. */
export class RequestError extends Error {
  constructor(
    readonly status: number,
    readonly code: string,
    message: string,
    readonly param: string | null = null,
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
  n: z.int().min(1).max(MAX_CHOICES).nullish(),
  stop: z.union([stop.transform((one) => [one]), z.array(stop).max(4)]).nullish(),
  stream: z.boolean().nullish(),
  stream_options: z.object({ include_usage: z.boolean().nullish() }).nullish(),
  // Requests share prefixes only under the same salt.
  cache_salt: z.string().nullish(),
  // Clients send these unasked. They are taken at the value that does nothing.
  user: z.string().nullish(),
  safety_identifier: z.string().nullish(),
  // A hint at which server has the prefix. This one looks at every prefix that it has.
  prompt_cache_key: z.string().nullish(),
  store: z.literal(false).nullish(),
  logprobs: z.literal(false).nullish(),
  top_logprobs: z.null().optional(),
  seed: z.null().optional(),
  response_format: z.strictObject({ type: z.literal('text') }).nullish(),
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
    throw new RequestError(
      400,
      'invalid_json',
      `The body is not JSON: ${(error as Error).message}`,
    );
  }
  const { data, error } = chatRequest.safeParse(json);
  if (data) return data;
  const [issue] = error.issues;
  const message = `${issue.path.join('.') || 'The request'}: ${issue.message}`;
  if (issue.code === 'unrecognized_keys') {
    const param = [...issue.path, issue.keys[0]].join('.');
    throw new RequestError(400, 'unsupported_parameter', message, param);
  }
  throw new RequestError(400, 'invalid_value', message, issue.path.join('.') || null);
}
