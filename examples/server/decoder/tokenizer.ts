// Between a conversation's text and a model's tokens.

import { existsSync, readFileSync } from 'node:fs';
import { join } from 'node:path';

import { Template } from '@huggingface/jinja';
import { Tokenizer } from '@huggingface/tokenizers';

import { readJson } from './config.ts';

export interface Message {
  role: 'system' | 'user' | 'assistant';
  content: string;
}

type SpecialToken = string | { content: string } | null;

interface TokenizerConfig {
  chat_template?: string | { name: string; template: string }[];
  bos_token?: SpecialToken;
  eos_token?: SpecialToken;
}

export class ChatTokenizer {
  readonly #config: TokenizerConfig;
  readonly #tokenizer: Tokenizer;
  readonly #template: Template | undefined;

  constructor(folder: string) {
    this.#config = readJson(folder, 'tokenizer_config.json');
    this.#tokenizer = new Tokenizer(readJson(folder, 'tokenizer.json'), this.#config);
    const path = join(folder, 'chat_template.jinja');
    const found = existsSync(path) ? readFileSync(path, 'utf8') : this.#config.chat_template;
    const source = Array.isArray(found)
      ? found.find(({ name }) => name === 'default')?.template
      : found;
    this.#template = source ? new Template(source) : undefined;
  }

  /** The tokens after which the assistant speaks. A model without a template continues the text. */
  prompt(messages: Message[]): number[] {
    if (!this.#template) return this.encode(messages.map(({ content }) => content).join(''));
    const textOf = (token?: SpecialToken) => (typeof token === 'string' ? token : token?.content);
    const text = this.#template.render({
      messages,
      add_generation_prompt: true,
      bos_token: textOf(this.#config.bos_token),
      eos_token: textOf(this.#config.eos_token),
    });
    return this.#tokenizer.encode(text, { add_special_tokens: false }).ids;
  }

  encode(text: string): number[] {
    return this.#tokenizer.encode(text).ids;
  }

  decode(tokens: number[]): string {
    const options = { skip_special_tokens: true, clean_up_tokenization_spaces: false };
    return this.#tokenizer.decode(tokens, options);
  }
}
