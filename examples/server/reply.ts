// OpenAI's two forms of a chat completion: one JSON object, or a stream of events.

import { randomUUID } from 'node:crypto';
import type { ServerResponse } from 'node:http';

import type { Answer } from './chat.ts';

export function sendJson(response: ServerResponse, status: number, body: unknown): void {
  response.writeHead(status, { 'content-type': 'application/json' }).end(JSON.stringify(body));
}

/** A stream that has begun can only carry its error as a last event. */
export function sendError(response: ServerResponse, status: number, message: string): void {
  const body = {
    error: { message, type: status < 500 ? 'invalid_request_error' : 'server_error' },
  };
  if (response.headersSent) response.end(event(body));
  else sendJson(response, status, body);
}

export function sendAnswer(response: ServerResponse, model: string, answer: Answer): void {
  const message = { role: 'assistant', content: answer.text, refusal: null };
  sendJson(response, 200, {
    ...heading('chat.completion', model),
    choices: [{ index: 0, message, logprobs: null, finish_reason: answer.finishReason }],
    usage: usageOf(answer),
  });
}

export class AnswerStream {
  readonly #heading: object;

  constructor(
    private readonly response: ServerResponse,
    model: string,
  ) {
    this.#heading = heading('chat.completion.chunk', model);
  }

  text(content: string): void {
    this.#choice({ content }, null);
  }

  end(answer: Answer, withUsage: boolean): void {
    this.#choice({}, answer.finishReason);
    if (withUsage) this.#chunk({ choices: [], usage: usageOf(answer) });
    this.response.end('data: [DONE]\n\n');
  }

  /** The status waits for the first text, so that a request can be refused until then. */
  #choice(delta: object, finishReason: string | null): void {
    if (!this.response.headersSent) {
      this.response.writeHead(200, {
        'content-type': 'text/event-stream',
        'cache-control': 'no-cache',
      });
      this.#choice({ role: 'assistant', content: '' }, null);
    }
    this.#chunk({ choices: [{ index: 0, delta, finish_reason: finishReason }] });
  }

  #chunk(fields: object): void {
    this.response.write(event({ ...this.#heading, ...fields }));
  }
}

function event(data: unknown): string {
  return `data: ${JSON.stringify(data)}\n\n`;
}

function heading(object: string, model: string) {
  return { id: `chatcmpl-${randomUUID()}`, object, created: Math.floor(Date.now() / 1000), model };
}

function usageOf({ promptTokens, cachedTokens, completionTokens }: Answer) {
  return {
    prompt_tokens: promptTokens,
    completion_tokens: completionTokens,
    total_tokens: promptTokens + completionTokens,
    prompt_tokens_details: { cached_tokens: cachedTokens },
  };
}
