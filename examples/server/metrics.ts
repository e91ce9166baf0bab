import type { PrefixCache } from 'metal-kv';

import type { Answer } from './chat.ts';

/** What `/metrics` shows. */
export class Metrics {
  /** Chat completions, and all requests that did not succeed, by how they ended. */
  readonly requests = { completed: 0, cancelled: 0, refused: 0, failed: 0 };
  readonly #tokens = { prompt: 0, cached: 0, completion: 0 };

  constructor(private readonly prefixes: PrefixCache) {}

  countTokens({ promptTokens, cachedTokens, completionTokens }: Answer): void {
    this.#tokens.prompt += promptTokens;
    this.#tokens.cached += cachedTokens;
    this.#tokens.completion += completionTokens;
  }

  /** In the text format of Prometheus. */
  render(pending: number): string {
    const { store, ...prefixes } = this.prefixes.stats();
    const memory = this.prefixes.device.memory();
    return [
      ...family('chat_requests_total', 'outcome', this.requests),
      ...family('chat_tokens_total', 'kind', this.#tokens),
      ...single({
        chat_requests_pending: pending,
        metal_kv_device_used_bytes: memory.usedBytes,
        metal_kv_device_reserved_bytes: memory.reservedBytes,
        metal_kv_prefix_bytes: prefixes.bytes,
        metal_kv_prefix_hits_total: prefixes.hits,
        metal_kv_prefix_misses_total: prefixes.misses,
        metal_kv_prefix_evictions_total: prefixes.evictions,
        metal_kv_store_hits_total: store?.hits ?? 0,
        metal_kv_store_read_bytes_total: store?.bytesRead ?? 0,
        metal_kv_store_written_bytes_total: store?.bytesWritten ?? 0,
        metal_kv_store_errors_total: store?.errors ?? 0,
        metal_kv_store_queued: store?.queued ?? 0,
      }),
      '',
    ].join('\n');
  }
}

function typeLine(name: string): string {
  return `# TYPE ${name} ${name.endsWith('_total') ? 'counter' : 'gauge'}`;
}

function family(name: string, label: string, values: Record<string, number>): string[] {
  const lines = Object.entries(values).map(([key, value]) => `${name}{${label}="${key}"} ${value}`);
  return [typeLine(name), ...lines];
}

function single(values: Record<string, number>): string[] {
  return Object.entries(values).flatMap(([name, value]) => [typeLine(name), `${name} ${value}`]);
}
