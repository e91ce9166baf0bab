// The header and the small tensors of an mlx-lm file that is being written.

import { type ElementType, type Header, makeHeader, type TensorShape } from '../safetensors';
import {
  ATTENTION_CLASSES,
  type AttentionClass,
  type Fields,
  type MlxLayout,
  type Place,
  PREFIXES,
} from './layout';

export class Document {
  /** The bytes of the tensors that are not tokens, by name. */
  readonly constants = new Map<string, Uint8Array>();
  private readonly metadata: Map<string, string>;
  private readonly tensors: TensorShape[] = [];
  private scalars = 0;

  constructor(
    readonly layout: MlxLayout,
    userMetadata: [string, string][],
  ) {
    this.metadata = new Map(userMetadata);
    if (layout === '0.32') this.metadata.set(`${PREFIXES[layout].scalars}0`, '');
  }

  header(): Header {
    return makeHeader(this.metadata, this.tensors);
  }

  addTensor(name: string, dtype: ElementType, shape: readonly number[]): void {
    this.tensors.push({ name, dtype, shape });
  }

  addIntegers(name: string, values: readonly number[], shape = [values.length]): void {
    this.addTensor(name, 'I32', shape);
    this.constants.set(name, new Uint8Array(Int32Array.from(values).buffer));
  }

  addClass(place: Place, className: string): void {
    if (!place.classIsTensor) return void this.metadata.set(place.classKey, className);
    this.addIntegers(place.classKey, [...Buffer.from(className)]);
    this.addScalar(place.classKey, 'string');
  }

  /** Ends a layer of recurrent states, which in 0.32 also says that it is in no prefill. */
  addNoFields(place: Place): void {
    if (this.layout === '0.31') return void this.metadata.set(place.fields, '');
    for (const name of [place.item(1), place.item(2)]) {
      this.addTensor(name, 'F32', [0]);
      this.addScalar(name, 'none');
    }
  }

  addFields(place: Place, className: AttentionClass, fields: Fields): void {
    const { batched, [this.layout]: names } = ATTENTION_CLASSES[className];
    if (this.layout === '0.31' && names.length === 0) this.metadata.set(place.fields, '');
    names.forEach((field, i) => {
      const value = fields[field] ?? 0;
      const name = place.item((batched ? 4 : 2) + i);
      if (this.layout === '0.31') {
        // mlx-lm reads `rotated` with bool(), to which only the empty string is false.
        this.metadata.set(`${place.fields}.${i}`, field === 'rotated' ? '' : String(value));
      } else {
        if (field === 'rotated') this.addTensor(name, 'BOOL', []);
        else this.addIntegers(name, [value], []);
        this.addScalar(name, 'scalar');
      }
    });
  }

  /** Lists a tensor that stands for a Python value. */
  private addScalar(name: string, type: 'scalar' | 'string' | 'none'): void {
    const key = `${PREFIXES['0.32'].scalars}${++this.scalars}`;
    this.metadata.set(`${key}.0`, name).set(`${key}.1`, type);
  }
}
