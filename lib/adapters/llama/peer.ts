// The public members of node-llama-cpp that the adapter uses. They are declared here so that
// neither building nor using the package needs it installed.

import { expected, MetalKVError, show } from '../../util/errors';

export interface PeerModel {
  readonly filename: string | undefined;
  readonly architecture: string;
  readonly llama: { readonly llamaCppRelease: { readonly repo: string; readonly release: string } };
  readonly fileInsights: { readonly isRecurrent: boolean };
  readonly fileInfo: {
    /** One for each part of the GGUF. */
    readonly sourceData: readonly { readonly path: string }[];
    /** The header's section for the architecture, after `metadataOverrides`. */
    readonly architectureMetadata: {
      readonly attention?: { readonly causal?: boolean; readonly sliding_window?: number };
    };
  };
  tokenize(text: string): number[];
}

export interface PeerContext {
  readonly model: PeerModel;
  dispose: () => Promise<void>;
}

export interface PeerRange {
  readonly start: number;
  readonly end: number;
}

/** What the caller of a generation may feed it in place of the token that it gave. */
export type Replacement = number | number[] | undefined;

export type Generation = AsyncGenerator<unknown, void, Replacement>;

/** Each method that changes what a sequence holds. Its `evaluate` calls `evaluateWithMetadata`. */
export interface Changes {
  adaptStateToTokens: (tokens: number[], allowShift?: boolean) => Promise<void>;
  clearHistory: () => Promise<void>;
  controlledEvaluate: (input: unknown[], options?: object) => Promise<unknown>;
  dispose: () => Promise<void>;
  eraseContextTokenRanges: (ranges: PeerRange[]) => Promise<void>;
  evaluateWithMetadata: (tokens: number[], metadata: object, options?: object) => Generation;
  evaluateWithoutGeneratingNewTokens: (tokens: number[], options?: object) => Promise<void>;
  loadStateFromFile: (path: string, risk: { acceptRisk: true }) => Promise<void>;
}

export interface PeerSequence extends Changes {
  readonly context: PeerContext;
  readonly contextSize: number;
  readonly contextTokens: number[];
  readonly disposed: boolean;
  readonly nextTokenIndex: number;
  /** The oldest position that every layer still has. */
  readonly stateCellsStartIndex: number;
  readonly tokenPredictor: object | undefined;
  saveStateToFile(path: string): Promise<unknown>;
}

const CHANGES = [
  'adaptStateToTokens',
  'clearHistory',
  'controlledEvaluate',
  'dispose',
  'eraseContextTokenRanges',
  'evaluateWithMetadata',
  'evaluateWithoutGeneratingNewTokens',
  'loadStateFromFile',
] as const satisfies (keyof Changes)[];

/** The sequence's own methods, which stay callable after the adapter has replaced them. */
export function changesOf(sequence: PeerSequence): Changes {
  const bound = CHANGES.map((name) => [name, (sequence[name] as () => unknown).bind(sequence)]);
  return Object.fromEntries(bound) as Changes;
}

export function checkSequence(value: unknown): PeerSequence {
  const sequence = value as PeerSequence | null | undefined;
  if (typeof sequence?.nextTokenIndex !== 'number') {
    throw expected('sequence', 'a LlamaContextSequence', value);
  }
  const missing = [...CHANGES, 'saveStateToFile', 'stateCellsStartIndex'].find(
    (name) => !(name in sequence),
  );
  if (missing || !sequence.context.model.fileInfo.sourceData) {
    const lack = `This release of node-llama-cpp has no ${missing ?? 'fileInfo.sourceData'}`;
    throw new MetalKVError('ERR_UNSUPPORTED', `${lack}. Use 3.22 or a later 3.x`);
  }
  if (sequence.disposed) throw new MetalKVError('ERR_DISPOSED', 'The sequence is disposed');
  return sequence;
}

export function unsupported(model: PeerModel, reason: string, cause?: unknown): MetalKVError {
  const name = `${show(model.filename)} (${show(model.architecture)})`;
  const { release } = model.llama.llamaCppRelease;
  const message = `Cannot reuse prefixes of ${name} in llama.cpp ${release}: ${reason}`;
  return new MetalKVError('ERR_UNSUPPORTED', message, { cause });
}
