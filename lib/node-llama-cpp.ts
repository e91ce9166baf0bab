/**
 * Prefix reuse for `node-llama-cpp`, which this module never loads.
 *
 * @packageDocumentation
 */

export { type SequenceOptions, withPrefixCache } from './adapters/llama/attach';
