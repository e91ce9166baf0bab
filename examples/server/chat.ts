// From a request's messages to the text of its answers, whichever engine runs the model.

import { ContextWindow } from './context-window.ts';
import { type Engine, PromptTooLongError } from './engines/engine.ts';
import { type ChatRequest, RequestError } from './request.ts';
import { TextStream } from './text.ts';

const MAX_PENDING = 64;

export interface Answer {
  choices: { text: string; finishReason: 'stop' | 'length' }[];
  promptTokens: number;
  cachedTokens: number;
  completionTokens: number;
}

type OnText = (choice: number, text: string) => void;

export class Chat {
  readonly #pending = new Set<Promise<unknown>>();

  constructor(
    readonly name: string,
    readonly engine: Engine,
  ) {}

  /** Requests that are running or waiting. */
  get pending(): number {
    return this.#pending.size;
  }

  /** Once `signal` aborts, it ends at the next token with what it has. */
  async answer(request: ChatRequest, signal: AbortSignal, onText: OnText): Promise<Answer> {
    if (this.pending >= MAX_PENDING) {
      throw new RequestError(429, 'rate_limit_exceeded', 'Too many requests are waiting');
    }
    const answer = this.#generate(request, signal, onText);
    this.#pending.add(answer);
    try {
      return await answer;
    } catch (error) {
      if (!(error instanceof PromptTooLongError)) throw error;
      throw new RequestError(400, 'context_length_exceeded', error.message, 'messages');
    } finally {
      this.#pending.delete(answer);
    }
  }

  /** Resolves when the requests that it has now are over. */
  async idle(): Promise<void> {
    await Promise.allSettled(this.#pending);
  }

  #promptOf(messages: ChatRequest['messages']): number[] {
    const refusal = (why: string) => new RequestError(400, 'invalid_value', why, 'messages');
    let prompt: number[];
    try {
      prompt = this.engine.prompt(messages);
    } catch (error) {
      throw refusal(`The chat template refused: ${(error as Error).message}`);
    }
    if (prompt.length === 0) throw refusal('The messages have no tokens');
    const { contextLength, shiftsContext } = this.engine;
    if (prompt.length < contextLength) return prompt;
    // Earlier messages may be forgotten, but no part of the last one.
    if (shiftsContext && messages.length > 1) {
      const window = new ContextWindow(contextLength);
      const afterGap = window.fit(prompt).length - window.gap.start;
      if (this.#promptOf(messages.slice(-1)).length <= afterGap) return prompt;
    }
    const sizes = `${prompt.length} tokens, and the model's context has ${contextLength}`;
    throw new PromptTooLongError(`The messages have ${sizes}`);
  }

  async #generate(request: ChatRequest, signal: AbortSignal, onText: OnText): Promise<Answer> {
    const { engine } = this;
    const prompt = this.#promptOf(request.messages);
    const wanted = request.max_completion_tokens ?? request.max_tokens ?? Infinity;
    const room = engine.contextLength - (engine.shiftsContext ? 0 : prompt.length);
    const maxTokens = Math.min(wanted, room);
    const choices = Array.from({ length: request.n ?? 1 }, () => ({
      stream: new TextStream((tokens) => engine.decode(tokens), request.stop ?? []),
      tokens: 0,
      ended: false,
    }));
    const emit = (index: number, text: string) => text && onText(index, text);
    let cachedTokens = 0;

    await engine.run({
      prompt,
      choices: choices.length,
      temperature: request.temperature ?? 1,
      salt: request.cache_salt ?? undefined,
      signal,
      onStart: (reused) => (cachedTokens = reused),
      onToken(index, token) {
        const choice = choices[index];
        choice.tokens++;
        choice.ended = engine.endsAnswer(token);
        if (!choice.ended) emit(index, choice.stream.push(token));
        return !choice.ended && !choice.stream.stopped && choice.tokens < maxTokens;
      },
    });
    choices.forEach(({ stream }, index) => emit(index, stream.end()));

    return {
      choices: choices.map(({ stream, ended }) => ({
        text: stream.text,
        finishReason: ended || stream.stopped ? 'stop' : 'length',
      })),
      promptTokens: prompt.length,
      cachedTokens,
      completionTokens: choices.reduce((sum, { tokens }) => sum + tokens, 0),
    };
  }
}
