// Continuous batching. Every running answer is a row of one cache, and each forward pass is one step
// of that cache. A step mixes rows that decode, rows that check drafts, and chunks of prompts, so
// requests come and go between any two tokens, and a long prompt does not stop the running answers.

import { type ErrorCode, MetalKVError, type PrefixCache } from 'metal-kv';

import { ContextWindow } from './context-window.ts';
import type { Cache, Model, Storage, Workspace } from './decoder/model.ts';
import { type Job, PromptTooLongError } from './engines/engine.ts';
import { lookUpDraft, sample } from './sampling.ts';

export interface SchedulerOptions {
  /** The most tokens in a step. More make prompts faster, and the gaps in running answers longer. */
  stepTokens?: number;
  /** The most tokens to guess for a row in a step. */
  draftTokens?: number;
  /** The most tokens in a row. A chat that outgrows it forgets its middle. Default: no bound. */
  contextTokens?: number;
  storage?: Storage;
}

/** One choice of a job. */
interface Sequence {
  job: Job;
  choice: number;
  /** The prompt and the answer so far, less what it has forgotten. Its row holds a prefix of these. */
  tokens: number[];
  /** The job's other choices, until the prompt is computed and they branch off. */
  twins: Sequence[];
  /** Whether it has had a row before. */
  started: boolean;
  /** Whether it has given a token. */
  answered: boolean;
  done: boolean;
  settle(error?: unknown): void;
}

/** What a row brings to a step. */
interface Share {
  /** Tokens of its sequence that it does not hold yet. */
  known: number[];
  /** Guesses at what follows them. */
  draft: number[];
  /** Whether `known` reaches the end of the sequence, so that the step gives it a new token. */
  samples: boolean;
}

export class Scheduler implements Disposable {
  readonly totals = { steps: 0, preemptions: 0, shifts: 0, drafted: 0, accepted: 0 };
  readonly #batch: Cache;
  readonly #stepTokens: number;
  readonly #draftTokens: number;
  readonly #context: ContextWindow;
  /** In the order of the batch's rows, which is oldest first. */
  #running: Sequence[] = [];
  #waiting: Sequence[] = [];
  /** Memory has run short, so admitting is pointless until a job ends. */
  #full = false;
  #serving = false;

  constructor(
    private readonly model: Model,
    private readonly prefixes: PrefixCache,
    { stepTokens = 256, draftTokens = 4, contextTokens, storage }: SchedulerOptions = {},
  ) {
    this.#batch = model.newCache(prefixes.device, storage);
    this.#stepTokens = stepTokens;
    this.#draftTokens = draftTokens;
    this.#context = new ContextWindow(contextTokens ?? Number.MAX_SAFE_INTEGER);
  }

  /** Resolves when every choice has ended. One that alone outgrows the device's memory ends there. */
  async run(job: Job): Promise<void> {
    const prompt = this.#context.fit(job.prompt);
    if (this.#batch.projectedBytes(prompt.length) > this.#batch.device.memory().limitBytes) {
      throw tooLong(job);
    }
    const sequences: Sequence[] = [];
    const endings = Array.from({ length: job.choices }, (_, choice) => {
      const state = { tokens: [...prompt], twins: [], started: choice > 0, answered: false };
      return new Promise((settle) =>
        sequences.push({ job, choice, ...state, done: false, settle }),
      );
    });
    const [first, ...twins] = sequences;
    first.twins = twins;
    this.#waiting.push(first);
    if (!this.#serving) void this.#serve();
    const error = (await Promise.all(endings)).find(Boolean);
    if (error) throw error;
    // It was done before its first token, so its prompt ran out of memory.
    if (first.done && !first.answered) throw tooLong(job);
  }

  /** Jobs that are left fail. */
  [Symbol.dispose](): void {
    this.#batch.dispose();
  }

  async #serve(): Promise<void> {
    this.#serving = true;
    while (this.#running.length + this.#waiting.length > 0) {
      try {
        await this.#retire();
        this.#shift();
        await this.#admit();
        if (this.#running.length > 0) await this.#step();
      } catch (error) {
        // Only a fault of the model or the device comes here, and never a lack of memory.
        if (!this.#batch.disposed) this.#batch.clear();
        for (const sequence of this.#running.splice(0)) end(sequence, error);
        for (const sequence of this.#waiting.splice(0)) end(sequence, error);
      }
    }
    this.#serving = false;
  }

  /** Rows that have filled their context drop its middle, and go on without computing anything anew. */
  #shift(): void {
    const { size, gap } = this.#context;
    for (const [row, sequence] of [...this.#running.entries()].reverse()) {
      if (sequence.tokens.length <= size) continue;
      sequence.tokens = this.#context.fit(sequence.tokens);
      try {
        this.#batch.discard(gap.start, gap.end, { row, rope: this.model.rope });
        this.totals.shifts++;
      } catch (error) {
        // There is no memory to copy pages that it shares, or a window has dropped what it would need.
        if (!hasCode(error, 'ERR_OUT_OF_MEMORY', 'ERR_OUT_OF_RANGE')) throw error;
        this.#sendBack(row);
      }
    }
  }

  /**
   * Gives rows to waiting sequences while the next step has tokens to spare. Holding the others back
   * also lets them reuse the prompts before them, so a system prompt is computed once for a burst.
   */
  async #admit(): Promise<void> {
    while (this.#waiting.length > 0) {
      const offsets = this.#batch.rowOffsets;
      const backlog = this.#running.map(({ tokens }, row) => tokens.length - offsets[row]);
      const isAlone = backlog.length === 0;
      if (!isAlone && (this.#full || sum(backlog) >= this.#stepTokens)) return;

      const [sequence] = this.#waiting;
      const { job, tokens } = sequence;
      using row = this.#batch.makeEmptyBatch();
      const reused = await this.prefixes.restore(row, tokens, { salt: job.salt });
      // A prompt that has no room to finish beside the others would only be preempted halfway.
      const spareBytes = () =>
        row.device.memory().availableBytes - this.#batch.bytesNeeded(backlog);
      this.#full = !isAlone && row.bytesNeeded([tokens.length - reused]) > spareBytes();
      if (this.#full) return;

      this.#batch.mergeRows([row]);
      this.#running.push(...this.#waiting.splice(0, 1));
      if (!sequence.started) job.onStart?.(reused);
      sequence.started = true;
    }
  }

  /** Makes room until a step is sure to succeed, and runs it. So no work is ever thrown away. */
  async #step(): Promise<void> {
    for (let budget = this.#stepTokens; budget > 0;) {
      const shares = this.#share(budget);
      const lengths = shares.map(({ known, draft }) => known.length + draft.length);
      // `canStep` answers for pages alone, so all else that the pass needs is taken before it.
      using workspace = this.#tryWorkspace(sum(lengths));
      if (workspace && this.#batch.canStep(lengths)) {
        return await this.#forward(shares, lengths, workspace);
      }
      // The oldest row is never preempted, so something always gets done. Alone, it takes less.
      if (this.#running.length > 1) await this.#preempt();
      else budget = Math.floor(sum(lengths) / 2);
    }
    this.#running[0].done = true; // It is alone, and has no room for even one more token.
  }

  /** The oldest rows are served first, which are those that decode. Drafts get what is left. */
  #share(budget: number): Share[] {
    const offsets = this.#batch.rowOffsets;
    const known = this.#running.map(({ tokens }, row) => {
      const chunk = tokens.slice(offsets[row], offsets[row] + budget);
      budget -= chunk.length;
      return chunk;
    });
    return this.#running.map(({ tokens, twins }, row) => {
      const samples = offsets[row] + known[row].length === tokens.length;
      // Twins branch off at the end of the prompt, so their row must not go past it.
      const mayDraft = samples && twins.length === 0;
      const most = Math.min(this.#draftTokens, budget, this.#context.size - tokens.length);
      const draft = mayDraft ? lookUpDraft(tokens, most) : [];
      budget -= draft.length;
      return { known: known[row], draft, samples };
    });
  }

  #tryWorkspace(tokens: number): Workspace | undefined {
    try {
      return this.model.newWorkspace(this.#batch.device, tokens);
    } catch (error) {
      if (hasCode(error, 'ERR_OUT_OF_MEMORY')) return undefined;
      throw error;
    }
  }

  /**
   * The youngest row gives way. Its pages go to the prefix cache, which frees only as many as the
   * others need. It comes back like any prompt, and computes again only what was lost.
   */
  async #preempt(): Promise<void> {
    const row = this.#running.length - 1;
    await this.#remember(row);
    this.#sendBack(row);
    this.#full = true;
  }

  #sendBack(row: number): void {
    this.#batch.selectRows([...this.#running.keys()].toSpliced(row, 1));
    this.#waiting.unshift(...this.#running.splice(row, 1));
    this.totals.preemptions++;
  }

  async #forward(shares: Share[], lengths: number[], workspace: Workspace): Promise<void> {
    using step = this.#batch.beginStep({ lengths });
    const tokens = shares.flatMap(({ known, draft }) => [...known, ...draft]);
    // Logits are costly, and needed only after a row's last known token and after each guess.
    const sampled = shares.flatMap(({ known, samples }, row) =>
      samples ? range(step.starts[row] + known.length - 1, step.starts[row + 1]) : [],
    );
    const logits = await this.model.forward(this.#batch, { step, workspace, tokens, sampled });

    const keep = shares.map(({ known, draft, samples }, row) => {
      if (!samples) return known.length;
      const scores = logits.splice(0, draft.length + 1);
      return known.length + this.#extend(this.#running[row], draft, scores);
    });
    step.commit(keep); // The keys and values of wrong guesses are dropped.
    this.totals.steps++;

    // Each chunk of a prompt can be reused at once.
    for (const [row, { known }] of shares.entries()) {
      if (known.length > 1) await this.#remember(row);
    }

    // A row that is selected again shares its pages, so all choices hold the prompt once.
    const families = this.#running.map((sequence, row) =>
      shares[row].samples ? [sequence, ...sequence.twins.splice(0)] : [sequence],
    );
    if (families.every(({ length }) => length === 1)) return;
    this.#batch.selectRows(families.flatMap((family, row) => family.map(() => row)));
    this.#running = families.flat();
  }

  /**
   * Adds tokens to a sequence, and gives how many of them the draft had guessed. Every token is drawn
   * from the model's own scores, so drafts change how soon an answer comes, and not what it says.
   */
  #extend(sequence: Sequence, draft: number[], logits: Float32Array[]): number {
    for (const twin of sequence.twins) advance(twin, logits[0]);
    let right = 0;
    while (advance(sequence, logits[right]) === draft[right] && !sequence.done) right++;
    this.totals.drafted += draft.length;
    this.totals.accepted += right;
    return right;
  }

  /** Ends what is done or cancelled. Its rows go to the prefix cache, for the next turn. */
  async #retire(): Promise<void> {
    const isOver = ({ done, job }: Sequence) => done || job.signal?.aborted;
    if (this.#waiting.some(isOver)) this.#full = false;
    for (const sequence of this.#waiting.filter(isOver)) end(sequence);
    this.#waiting = this.#waiting.filter((sequence) => !isOver(sequence));

    const rows = [...this.#running.keys()];
    const leaving = rows.filter((row) => isOver(this.#running[row]));
    if (leaving.length === 0) return;
    for (const row of leaving) await this.#remember(row);
    const staying = rows.filter((row) => !leaving.includes(row));
    this.#batch.selectRows(staying);
    for (const row of leaving) end(this.#running[row]);
    this.#running = staying.map((row) => this.#running[row]);
    this.#full = false;
  }

  /** Copies nothing: the prefix cache shares the row's pages. */
  #remember(row: number): Promise<void> {
    const { tokens, job } = this.#running[row];
    return this.prefixes.insert(this.#batch, tokens, { row, salt: job.salt });
  }
}

function advance(sequence: Sequence, logits: Float32Array): number {
  const { job, choice, tokens } = sequence;
  const token = sample(logits, job.temperature);
  tokens.push(token);
  sequence.answered = true;
  sequence.done = !job.onToken(choice, token);
  return token;
}

function end(sequence: Sequence, error?: unknown): void {
  for (const each of [sequence, ...sequence.twins]) each.settle(error);
}

function hasCode(error: unknown, ...codes: ErrorCode[]): boolean {
  return error instanceof MetalKVError && codes.includes(error.code);
}

function tooLong({ prompt }: Job): Error {
  return new PromptTooLongError(`The device's memory cannot hold ${prompt.length} tokens`);
}

const sum = (values: number[]) => values.reduce((total, value) => total + value, 0);
const range = (start: number, end: number) =>
  Array.from({ length: end - start }, (_, i) => start + i);
