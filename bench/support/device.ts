// The device under test, and data for it.

import {
  type Device,
  type DeviceOptions,
  openDevice,
  type Tensor,
  type TensorType,
} from 'metal-kv';

import { type Contender, timed } from '../harness';

/** The K/V of a layer of Llama 3 8B, which every suite uses unless it says otherwise. */
export const GEOMETRY = { kvHeads: 8, headDim: 128 };

/** Metal on Apple Silicon, and elsewhere one thread of the CPU. */
export function openBenchDevice(options: DeviceOptions = {}): Device {
  const device = openDevice({ threads: 1, memoryLimit: 8 * 2 ** 30, ...options });
  if (device.backend === 'metal' && process.platform !== 'darwin') {
    device.dispose();
    throw new Error('The Metal simulator is never timed. Unset METAL_KV_ADDON.');
  }
  return device;
}

/** The targets of attention are set for the CPU. On Metal its rows are for information. */
export function cpuTarget(device: Device, target: number | undefined): number | undefined {
  return device.backend === 'cpu' ? target : undefined;
}

/** A contender that counts `work` and all that it queues on the device. */
export function timedOn(device: Device, work: () => void): Contender {
  return timed(() => {
    work();
    device.synchronize();
  });
}

/** Uniform, with a mean of 0 and a variance of 1. */
export function randomValues(count: number, seed = 1): Float32Array {
  const values = new Float32Array(count);
  let state = Math.imul(seed, 0x9e3779b1);
  for (let i = 0; i < count; i++) {
    state ^= state << 13;
    state ^= state >>> 17;
    state ^= state << 5;
    values[i] = (state / 2 ** 31) * Math.sqrt(3);
  }
  return values;
}

export function randomTensor(device: Device, shape: number[], dtype: TensorType = 'f16'): Tensor {
  return device.tensor(randomValues(shape.reduce((a, b) => a * b)), shape, dtype);
}
