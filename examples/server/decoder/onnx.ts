// Builds an ONNX graph in memory, for ONNX Runtime to run.

import proto, { type onnx } from 'onnx-proto';
import { InferenceSession } from 'onnxruntime-node';

import type { Weight } from './safetensors.ts';

const { AttributeProto, ModelProto, TensorProto } = proto.onnx;
const { BFLOAT16, FLOAT, FLOAT16, INT32, INT64 } = TensorProto.DataType;
const WEIGHT_TYPES: Record<string, number> = { F32: FLOAT, F16: FLOAT16, BF16: BFLOAT16 };

/** The first with RMSNormalization and RotaryEmbedding, and the version of the format that has it. */
const OPSET = 23;
const IR_VERSION = 11;

process.env.ORT_DISABLE_TELEMETRY ??= '1';

/** The name of a tensor in a graph. */
export type Value = string;

export class Graph {
  readonly #inputs: onnx.IValueInfoProto[] = [];
  readonly #constants: onnx.ITensorProto[] = [];
  readonly #nodes: onnx.INodeProto[] = [];

  input(name: string, type: 'float32' | 'int32' = 'float32'): Value {
    const elemType = type === 'int32' ? INT32 : FLOAT;
    this.#inputs.push({ name, type: { tensorType: { elemType } } });
    return name;
  }

  /** A weight, in the type that its file has. */
  weight({ dtype, shape, bytes }: Weight): Value {
    if (!(dtype in WEIGHT_TYPES)) throw new Error(`The model has weights of type ${dtype}`);
    return this.#constant({ dataType: WEIGHT_TYPES[dtype], dims: shape, rawData: bytes });
  }

  /** ONNX Runtime widens a constant once, as it loads the graph. */
  toFloat(x: Value): Value {
    return this.op('Cast', [x], { to: FLOAT });
  }

  /** In `shape`, 0 keeps an axis and -1 takes what is left. */
  reshape(x: Value, shape: number[]): Value {
    const sizes = this.#constant({ dataType: INT64, dims: [shape.length], int64Data: shape });
    return this.op('Reshape', [x, sizes]);
  }

  /** One of https://onnx.ai/onnx/operators. An attribute that is a whole number is an integer. */
  op(opType: string, input: Value[], attributes: Record<string, number> = {}): Value {
    const types = AttributeProto.AttributeType;
    const attribute = Object.entries(attributes).map(([name, value]) =>
      Number.isInteger(value)
        ? { name, type: types.INT, i: value }
        : { name, type: types.FLOAT, f: value },
    );
    const output = `${opType}${this.#nodes.length}`;
    this.#nodes.push({ opType, input, output: [output], attribute });
    return output;
  }

  /** A session that gives each of `outputs` under its key. */
  compile(outputs: Record<string, Value>, threads: number): Promise<InferenceSession> {
    const named = Object.entries(outputs).map(([name, value]) => ({
      opType: 'Identity',
      input: [value],
      output: [name],
    }));
    const graph = {
      name: 'stage',
      input: this.#inputs,
      initializer: this.#constants,
      node: [...this.#nodes, ...named],
      output: Object.keys(outputs).map((name) => ({
        name,
        type: { tensorType: { elemType: FLOAT } },
      })),
    };
    const model = { irVersion: IR_VERSION, opsetImport: [{ version: OPSET }], graph };
    return InferenceSession.create(ModelProto.encode(model).finish(), {
      intraOpNumThreads: threads,
      // Each session has threads of its own. If they went on spinning after a run, they would take
      // the cores from attention, and from the next session.
      extra: { session: { force_spinning_stop: '1' } },
    });
  }

  #constant(tensor: onnx.ITensorProto): Value {
    const name = `constant${this.#constants.length}`;
    this.#constants.push({ name, ...tensor });
    return name;
  }
}
