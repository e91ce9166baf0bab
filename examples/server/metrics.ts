// What `/metrics` shows.

import type { PrefixCache } from 'metal-kv';
import { Counter, Gauge, Registry } from 'prom-client';

import type { Answer, Chat } from './chat.ts';

const OUTCOMES = ['completed', 'cancelled', 'refused', 'failed'] as const;

export class Metrics {
  readonly registry = new Registry();

  readonly #requests = new Counter({
    name: 'chat_requests_total',
    help: 'Chat completions, and all requests that did not succeed, by how they ended',
    labelNames: ['outcome'],
    registers: [this.registry],
  });

  readonly #tokens = new Counter({
    name: 'chat_tokens_total',
    help: 'Tokens of prompts, those of them that were reused, and tokens of answers',
    labelNames: ['kind'],
    registers: [this.registry],
  });

  constructor(chat: Chat, prefixes: PrefixCache) {
    // A series that begins at zero shows its first rise.
    for (const outcome of OUTCOMES) this.#requests.inc({ outcome }, 0);
    this.countTokens({ promptTokens: 0, cachedTokens: 0, completionTokens: 0 });

    const memory = () => prefixes.device.memory();
    const stats = () => prefixes.stats();
    const store = () => prefixes.stats().store;
    const watch = this.#watch.bind(this);
    watch('chat_requests_pending', 'Running or waiting', () => chat.pending);
    watch('metal_kv_device_used_bytes', 'Pages and tensors', () => memory().usedBytes);
    watch('metal_kv_device_reserved_bytes', 'Held from the system', () => memory().reservedBytes);
    watch('metal_kv_prefix_bytes', 'Pages that prefixes hold', () => stats().bytes);
    watch('metal_kv_prefix_hits_total', 'Restores that reused a token', () => stats().hits);
    watch('metal_kv_prefix_misses_total', 'Restores that reused none', () => stats().misses);
    watch('metal_kv_prefix_evictions_total', 'Prefixes given up', () => stats().evictions);
    watch('metal_kv_store_hits_total', 'Restores that read the store', () => store()?.hits);
    watch('metal_kv_store_read_bytes_total', 'Read from it', () => store()?.bytesRead);
    watch('metal_kv_store_written_bytes_total', 'Written to it', () => store()?.bytesWritten);
    watch('metal_kv_store_errors_total', 'Calls to it that failed', () => store()?.errors);
    watch('metal_kv_store_queued', 'Prefixes that wait to be written', () => store()?.queued);
    const { totals = {} } = chat.engine;
    for (const name in totals) {
      watch(`engine_${name}_total`, `The engine's count of: ${name}`, () => totals[name]);
    }
  }

  countRequest(outcome: (typeof OUTCOMES)[number]): void {
    this.#requests.inc({ outcome });
  }

  countTokens({ promptTokens, cachedTokens, completionTokens }: Omit<Answer, 'choices'>): void {
    this.#tokens.inc({ kind: 'prompt' }, promptTokens);
    this.#tokens.inc({ kind: 'cached' }, cachedTokens);
    this.#tokens.inc({ kind: 'completion' }, completionTokens);
  }

  /** A number that is kept elsewhere, and read at each scrape. */
  #watch(name: string, help: string, read: () => number | undefined): void {
    const Metric = name.endsWith('_total') ? Counter : Gauge;
    const collect = () => {
      metric.reset();
      metric.inc(read() ?? 0);
    };
    const metric = new Metric({ name, help, collect, registers: [this.registry] });
  }
}
