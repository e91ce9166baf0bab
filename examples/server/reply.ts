// OpenAI's two forms of a chat completion: one JSON object, or a stream of events.

import { randomUUID } from 'node:crypto';
import type { ServerResponse } from 'node:http';

import type { Answer } from './chat.ts';
import type { RequestError } from './request.ts';

export function sendJson(response: ServerResponse, status: number, body: unknown): void {
  response.writeHead(status, { 'content-type': 'application/json' }).end(JSON.stringify(body));
}

/** A stream that has begun can only carry its error as a last event. */
export function sendError(response: ServerResponse, error: RequestError): void {
  const { status, message, param, code } = error;
  const type = status < 500 ? 'invalid_request_error' : 'server_error';
  const body = { error: { message, type, param, code } };
  if (response.headersSent) response.end(event(body));
  else sendJson(response, status, body);
}

export function sendAnswer(response: ServerResponse, model: string, answer: Answer): void {
  const choices = answer.choices.map(({ text, finishReason }, index) => ({
    index,
    message: { role: 'assistant', content: text, refusal: null },
    logprobs: null,
    finish_reason: finishReason,
  }));
  sendJson(response, 200, {
    ...heading('chat.completion', model),
    choices,
    usage: usageOf(answer),
  });
}

export class AnswerStream {
  readonly #heading: object;
  /** The choices that have had their first chunk, which names the role. */
  readonly #begun = new Set<number>();

  constructor(
    private readonly response: ServerResponse,
    model: string,
  ) {
    this.#heading = heading('chat.completion.chunk', model);
  }

  text(index: number, content: string): void {
    this.#choice(index, { content }, null);
  }

  end(answer: Answer, withUsage: boolean): void {
    answer.choices.forEach(({ finishReason }, index) => this.#choice(index, {}, finishReason));
    if (withUsage) this.#chunk({ choices: [], usage: usageOf(answer) });
    this.response.end('data: [DONE]\n\n');
  }

  /** The status waits for the first text, so that a request can be refused until then. */
  #choice(index: number, delta: object, finishReason: string | null): void {
    if (!this.response.headersSent) {
      this.response.writeHead(200, {
        'content-type': 'text/event-stream',
        'cache-control': 'no-cache',
      });
    }
    if (!this.#begun.has(index)) {
      this.#begun.add(index);
      this.#choice(index, { role: 'assistant', content: '' }, null);
    }
    this.#chunk({ choices: [{ index, delta, finish_reason: finishReason }] });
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
