// What the HTTP side asks of whatever runs the model.

import type { Message } from '../decoder/tokenizer.ts';

/** One request, in tokens. */
export interface Job {
  prompt: number[];
  /** How many continuations of the prompt to make. */
  choices: number;
  temperature: number;
  /** Jobs share prefixes only under the same salt. */
  salt?: string;
  /** Once it aborts, the job ends at the next token, or without having begun. */
  signal?: AbortSignal;
  /** Told, before the first token, how many of the prompt's tokens were reused. */
  onStart?(reused: number): void;
  /** Takes the next token of a choice, and says whether that choice goes on. */
  onToken(choice: number, token: number): boolean;
}

export interface Engine extends AsyncDisposable {
  /** The most tokens in a prompt and its answer together. */
  contextLength: number;
  /** Whether a chat may be longer all the same, because the engine forgets its middle. */
  shiftsContext?: boolean;
  /** The tokens after which the assistant speaks. */
  prompt(messages: Message[]): number[];
  /** Leaves text as the tokens have it, so that the next turn's prompt has the same tokens. */
  decode(tokens: number[]): string;
  endsAnswer(token: number): boolean;
  /** Resolves when every choice has ended. Calls may overlap. */
  run(job: Job): Promise<void>;
  /** Running totals of its own, for `/metrics`. */
  totals?: Readonly<Record<string, number>>;
}

/** The job cannot run, however long it waits. */
export class PromptTooLongError extends Error {}
