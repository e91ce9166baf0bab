/**
 * llama.cpp's sequence states: turns them into caches and back, and stores one as an exact delta
 * against its prefix. Deltas need no device, and do not load the native addon.
 *
 * @packageDocumentation
 */

export { type ErrorCode, MetalKVError } from './util/errors';
export type { EncodeOptions, InspectOptions } from './formats/llama/arguments';
export {
  decodeDeltaFile,
  type DeltaSizes,
  encodeDeltaFile,
  type FileOptions,
  inspectStateFile,
  type ParentFile,
} from './formats/llama/files';
export { exportLlamaState, type LlamaExportOptions } from './formats/llama/export';
export {
  type ImportedLlamaState,
  importLlamaState,
  type LlamaImportOptions,
  type LlamaStateOptions,
} from './formats/llama/import';
export type {
  DeltaInfo,
  Inspection,
  PlaneInfo,
  StateInfo,
  StreamInfo,
  UnreadableInfo,
} from './formats/llama/inspect';
export {
  decodeDelta,
  type DecodeOptions,
  deltaParentId,
  type EncodedDelta,
  encodeDelta,
  inspectState,
  isDelta,
  type Parent,
} from './formats/llama/memory';
export type { StateHeader } from './formats/llama/state';
