/**
 * Prefix reuse for `@huggingface/transformers`, which this module never loads.
 *
 * @packageDocumentation
 */

export {
  type ReuseOptions,
  type StorageOptions,
  withPrefixCache,
} from './adapters/transformers/generate';
