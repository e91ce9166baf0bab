import {
  type PreTrainedModel,
  type PreTrainedTokenizer,
  StoppingCriteria,
  type Tensor,
} from '@huggingface/transformers';
import type { ReuseOptions } from 'metal-kv/transformers';

import { type ChatRequest, RequestError } from './request.ts';
import { TextStream } from './text.ts';

const MAX_PENDING = 64;

export interface Answer {
  text: string;
  finishReason: 'stop' | 'length';
  promptTokens: number;
  cachedTokens: number;
  completionTokens: number;
}

/** Shows each new token to a function, which says whether to stop. */
class TokenWatcher extends StoppingCriteria {
  constructor(private readonly see: (token: number) => boolean) {
    super();
  }

  override _call([tokens]: number[][]): boolean[] {
    return [this.see(Number(tokens.at(-1)))];
  }
}

/** Answers requests one at a time, so that each can reuse all that came before it. */
export class Chat {
  /** Requests that are running or waiting. */
  pending = 0;
  #last: Promise<unknown> = Promise.resolve();

  constructor(
    readonly name: string,
    private readonly model: PreTrainedModel,
    private readonly tokenizer: PreTrainedTokenizer,
  ) {}

  /** Once `signal` aborts, it ends at the next token, or rejects if it has not begun. */
  answer(request: ChatRequest, signal: AbortSignal, onText?: (text: string) => void) {
    if (this.pending >= MAX_PENDING) throw new RequestError(429, 'Too many requests are waiting');
    const prompt = this.#promptOf(request);
    this.pending++;
    const answer = this.#last
      .then(() => this.#generate(request, prompt, signal, onText))
      .finally(() => this.pending--);
    this.#last = answer.catch(() => {});
    return answer;
  }

  /** Resolves when the requests that it has now are over. */
  async idle(): Promise<void> {
    await this.#last;
  }

  get #contextLength(): number {
    return this.model.config.max_position_embeddings ?? this.tokenizer.model_max_length;
  }

  #promptOf({ messages }: ChatRequest): Tensor {
    let prompt: Tensor;
    try {
      const options = { add_generation_prompt: true, return_dict: false } as const;
      prompt = this.tokenizer.apply_chat_template(messages, options);
    } catch (error) {
      throw new RequestError(400, `The chat template refused: ${(error as Error).message}`);
    }
    if (prompt.size < this.#contextLength) return prompt;
    const sizes = `${prompt.size} tokens, and the model's context has ${this.#contextLength}`;
    throw new RequestError(400, `The messages have ${sizes}`);
  }

  async #generate(
    request: ChatRequest,
    prompt: Tensor,
    signal: AbortSignal,
    onText?: (text: string) => void,
  ): Promise<Answer> {
    signal.throwIfAborted();
    const stream = new TextStream((tokens) => this.#decode(tokens), request.stop ?? []);
    const emit = (text: string) => text && onText?.(text);
    let cachedTokens = 0;
    const reuse: ReuseOptions = {
      salt: request.cache_salt ?? undefined,
      onRestore: (tokens) => (cachedTokens = tokens),
    };
    const wanted = request.max_completion_tokens ?? request.max_tokens ?? Infinity;
    const maxTokens = Math.min(wanted, this.#contextLength - prompt.size);
    const temperature = request.temperature ?? 1;
    const watcher = new TokenWatcher((token) => {
      emit(stream.push(token));
      return stream.stopped || signal.aborted;
    });

    const output = (await this.model.generate({
      inputs: prompt,
      max_new_tokens: maxTokens,
      do_sample: temperature > 0,
      temperature,
      stopping_criteria: [watcher],
      prefix_cache: reuse,
    })) as Tensor;
    emit(stream.end());

    const completionTokens = output.size - prompt.size;
    const ends = [this.model.generation_config?.eos_token_id, this.tokenizer.eos_token_id].flat();
    const ended = stream.stopped || ends.includes(Number(output.data[output.size - 1]));
    return {
      text: stream.text,
      finishReason: ended || completionTokens < maxTokens ? 'stop' : 'length',
      promptTokens: prompt.size,
      cachedTokens,
      completionTokens,
    };
  }

  /** Text is left as the tokens have it, so that the next turn's prompt has the same tokens. */
  #decode(tokens: number[]): string {
    const options = { skip_special_tokens: true, clean_up_tokenization_spaces: false };
    return this.tokenizer.decode(tokens, options);
  }
}
