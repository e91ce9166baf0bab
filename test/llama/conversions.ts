// The recorded caches of one prompt, and ways to compare caches.

import { readdirSync } from 'node:fs';

import { fixturePath } from '../support/fixtures';
import { contentsOf } from '../support/plans';

export const PROMPT = [1, 75, 104, 111, 35, 200, 17, 90, 258, 3];

export const recorded = (name) => fixturePath('conversions', name);

/** Each state that llama.cpp wrote, such as `qwen3-server-q8_0.bin`. */
export const STATES = readdirSync(recorded('')).filter((name) => name.endsWith('.bin'));

export const architectureOf = (state) => state.split('-')[0];
export const modelOf = (state) => recorded(`${architectureOf(state)}.gguf`);
export const mlxCacheOf = (state) => recorded(`${architectureOf(state)}.safetensors`);

/** The keys and the values of each layer, as the next token sees them. */
export const planesOf = (cache) => cache.layers.flatMap((layer) => contentsOf(layer).slice(0, 2));

/** The largest relative error of any plane. Values in a wrong order give more than 1. */
export function distance(actual, wanted) {
  expect(actual.map(({ length }) => length)).toEqual(wanted.map(({ length }) => length));
  const norm = (values) => Math.sqrt(values.reduce((sum, value) => sum + value ** 2, 0));
  const errors = wanted.map(
    (plane, p) => norm(plane.map((x, i) => x - actual[p][i])) / norm(plane),
  );
  return Math.max(...errors);
}

/** A GGUF that has no tensors. A value is a string, a number or a list of numbers. */
export function buildGguf(metadata) {
  const u32 = (value) => Buffer.from(Uint32Array.of(value).buffer);
  const u64 = (value) => [u32(value), u32(0)];
  const text = (value) => [...u64(Buffer.byteLength(value)), Buffer.from(value)];
  const typed = (value) => {
    if (typeof value === 'string') return [u32(8), ...text(value)];
    if (!Array.isArray(value)) return [u32(4), u32(value)];
    return [u32(9), u32(4), ...u64(value.length), ...value.map(u32)];
  };
  const entries = Object.entries(metadata).filter(([, value]) => value !== undefined);
  const body = entries.flatMap(([key, value]) => [...text(key), ...typed(value)]);
  return Buffer.concat([Buffer.from('GGUF'), u32(3), ...u64(0), ...u64(entries.length), ...body]);
}

/** By default the model of `buildState`'s states with V rows of 64 bytes: 3 layers, and 2 heads of 16. */
export function ggufOf(architecture, settings = {}) {
  const all = {
    block_count: 3,
    embedding_length: 32,
    vocab_size: 1000,
    'attention.head_count': 2,
    ...settings,
  };
  const named = Object.entries(all).map(([key, value]) => [`${architecture}.${key}`, value]);
  return buildGguf({ 'general.architecture': architecture, ...Object.fromEntries(named) });
}
