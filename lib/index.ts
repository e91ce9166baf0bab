/**
 * The KV cache for LLM inference servers in Node.
 *
 * @packageDocumentation
 */

/// <reference lib="esnext.disposable" preserve="true" />

export type { AppendInput } from './caches/append';
export type { Fetched, FetchOptions } from './caches/fetch';
export type { AnyCache } from './caches/any-cache';
export type { AttendOptions } from './caches/attend';
export {
  Cache,
  type CacheKind,
  type DiscardOptions,
  type InitializeOptions,
  type PrefillOptions,
  type RopeOption,
} from './caches/cache';
export type { WarmUpOptions } from './caches/warm-up';
export { HiddenCache, type HiddenTensors } from './caches/hidden-cache';
export {
  KVCache,
  type KVTensors,
  type PageTableEntry,
  type StoreTokenOptions,
  type TokenLocation,
} from './caches/kv-cache';
export { type MLAAttendOptions, MLACache, type MLATensors } from './caches/mla-cache';
export { ModelCache } from './caches/model-cache';
export {
  type Intermediate,
  RecurrentCache,
  type RecurrentStates,
  type UpdateOptions,
} from './caches/recurrent-cache';
export { Snapshot } from './caches/snapshot';
export { type BidirectionalSpan, Step, type StepOptions } from './caches/step';
export type { MaskOptions } from './caches/token-cache';
export type { HiddenCacheOptions } from './models/hidden';
export type { KVCacheOptions } from './models/kv';
export type { MLACacheOptions } from './models/mla';
export type { RecurrentCacheOptions } from './models/recurrent';
export type { FromConfigOptions } from './models/layers';
export type { Rope } from './models/rope';
export type { DeviceBuffer } from './device/buffer';
export type { Backend } from './device/context';
export {
  Device,
  type DeviceOptions,
  type DeviceStats,
  type MemoryUsage,
  openDevice,
} from './device/device';
export type { FloatType, Layout, StorageType, TensorType } from './device/dtype';
export type { Float16ArrayLike, HostData, HostTarget } from './device/host-data';
export type { HostInput, Input, TensorInput } from './device/input';
export { type OwnsTensors, Tensor } from './device/tensor';
export { type ErrorCode, type ErrorDetails, MetalKVError } from './util/errors';
export { loadCache } from './formats/cache-file/load';
export { saveCache } from './formats/cache-file/save';
export type { LoadedCache, LoadOptions, SaveOptions } from './formats/options';
export type { Mask } from './sequence/view';
export type {
  CheckpointOptions,
  DeleteOptions,
  InsertOptions,
  LookUpOptions,
  PrefixCacheOptions,
  PrefixStats,
} from './prefix/options';
export { PrefixCache } from './prefix/prefix-cache';
export type { MediaSpan, PrefixMatch, PromptOptions } from './prefix/prompt';
export type { Tokens } from './prefix/tokens';
export { DiskStore, type DiskStoreOptions } from './prefix/stores/disk-store';
export type { PrefixStore, StoreStats } from './prefix/stores/prefix-store';
