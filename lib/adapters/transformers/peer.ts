// What the adapter uses of transformers.js 4. Nothing is imported from it: its ESM and CommonJS
// builds each have a Tensor class, and a model takes only the tensors of its own.

export interface PeerTensor {
  readonly type: string;
  readonly dims: readonly number[];
  readonly data: unknown;
}

export type PeerTensorClass = new (type: string, data: unknown, dims: number[]) => PeerTensor;

export interface TokenTensor extends PeerTensor {
  readonly data: BigInt64Array;
}

/** An input of an ONNX graph. An axis of variable size has a name in place of a number. */
export interface GraphInput {
  readonly name: string;
  readonly type?: string;
  readonly shape?: readonly (number | string)[];
}

export interface Session {
  readonly inputMetadata?: readonly GraphInput[];
  readonly config?: { readonly dtype?: string; readonly device?: string };
}

export interface GenerationConfig {
  readonly return_dict_in_generate?: boolean;
}

export interface RopeConfig {
  readonly type?: string;
  readonly rope_type?: string;
  readonly original_max_position_embeddings?: number;
}

export interface ModelConfig extends GenerationConfig {
  readonly model_type?: string;
  readonly is_encoder_decoder?: boolean;
  readonly max_position_embeddings?: number;
  readonly original_max_position_embeddings?: number;
  readonly rope_scaling?: RopeConfig | null;
  readonly rope_parameters?: RopeConfig | null;
}

export interface GenerateArguments extends GenerationConfig {
  readonly generation_config?: GenerationConfig | null;
  readonly [name: string]: unknown;
}

export interface Generated {
  readonly sequences: TokenTensor;
  readonly past_key_values: Readonly<Record<string, PeerTensor | undefined>>;
}

export interface PeerModel {
  readonly config: ModelConfig;
  readonly generation_config?: GenerationConfig | null;
  readonly sessions: Readonly<Record<string, Session>>;
  generate(args: GenerateArguments): Promise<unknown>;
}

/** Stands in for the `DynamicCache` of transformers.js, which could only be had by importing it. */
export class PastKeyValues {
  constructor(tensors: Record<string, PeerTensor>) {
    this.update(tensors);
  }

  get_seq_length(): number {
    return (Object.values(this)[0] as PeerTensor).dims[2];
  }

  update(tensors: Record<string, PeerTensor>): void {
    Object.assign(this, tensors);
  }

  /** Its tensors are on the host, where there is nothing to release. */
  dispose(): Promise<void> {
    return Promise.resolve();
  }
}
