/**
 * Devices, tensors, caches, prefix reuse and files.
 *
 * @packageDocumentation
 */

/// <reference lib="esnext.disposable" preserve="true" />

// docs/reference.md lists the classes and functions in this order.

export {
  openDevice,
  Device,
  type DeviceOptions,
  type DeviceStats,
  type MemoryUsage,
} from './device/device';
export type { Backend } from './device/context';
export { Handle } from './device/handle';
export { type OwnsTensors, Tensor } from './device/tensor';
export type { FloatType, Layout, StorageType, TensorType } from './device/dtype';
export type { Float16ArrayLike, HostData, HostTarget } from './device/host-data';
export type { HostInput, Input, TensorInput } from './device/input';

export {
  Cache,
  type CacheKind,
  type DiscardOptions,
  type InitializeOptions,
  type PrefillOptions,
  type RopeOption,
} from './caches/cache';
export type { AnyCache } from './caches/any-cache';
export type { WarmUpOptions } from './caches/warm-up';
export { type BidirectionalSpan, Step, type StepOptions } from './caches/step';
export { Snapshot } from './caches/snapshot';
export { LayerCache } from './caches/layer-cache';
export { type MaskOptions, TokenCache } from './caches/token-cache';
export type { AppendInput } from './caches/append';
export type { Fetched, FetchOptions } from './caches/fetch';
export type { Mask } from './sequence/view';

export {
  KVCache,
  type KVTensors,
  type PageTableEntry,
  type StoreTokenOptions,
  type TokenLocation,
} from './caches/kv-cache';
export type { KVCacheOptions } from './models/kv';
export type { AttendOptions } from './caches/attend';
export type { DeviceBuffer } from './device/buffer';
export {
  type MLAAttendOptions,
  MLACache,
  type MLATensors,
  type TopKOptions,
} from './caches/mla-cache';
export type { MLACacheOptions } from './models/mla';
export { HiddenCache, type HiddenTensors } from './caches/hidden-cache';
export type { HiddenCacheOptions } from './models/hidden';
export {
  type Intermediate,
  RecurrentCache,
  type RecurrentFetchOptions,
  type RecurrentStates,
  type UpdateOptions,
} from './caches/recurrent-cache';
export type { RecurrentCacheOptions } from './models/recurrent';
export { ModelCache } from './caches/model-cache';
export type { Bidirectional } from './models/families/family';
export type { ModelCacheOptions } from './models/model';
export { type Rope, ropeFromConfig } from './models/rope';
export type { FromConfigOptions } from './models/layers';

export { PrefixCache } from './prefix/prefix-cache';
export type {
  CheckpointOptions,
  DeleteOptions,
  InsertOptions,
  LookupOptions,
  PrefixCacheOptions,
  PrefixStats,
} from './prefix/options';
export type { MediaSpan, PrefixMatch, PromptOptions } from './prefix/prompt';
export type { Tokens } from './prefix/tokens';
export { DiskStore, type DiskStoreOptions } from './prefix/stores/disk-store';
export type { PrefixStore, StoreStats } from './prefix/stores/prefix-store';

export { saveCache } from './formats/cache-file/save';
export { loadCache } from './formats/cache-file/load';
export type { LoadedCache, LoadOptions, SaveOptions } from './formats/options';

export { type ErrorCode, type ErrorDetails, MetalKVError } from './util/errors';
