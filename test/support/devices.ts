// Runs tests on every backend, and ends each by checking for leaks and for faults in Metal's use.

import { existsSync } from 'node:fs';
import { join } from 'node:path';
import { openDevice } from 'metal-kv';

const SIMULATOR = join(__dirname, '../../build/sim/metal_kv.node');
const onMac = process.platform === 'darwin';

/** The addon whose Metal is simulated; undefined on a Mac, and where it is not built. */
const simulatorAddon = onMac
  ? undefined
  : process.env.METAL_KV_ADDON || (existsSync(SIMULATOR) ? SIMULATOR : undefined);

// eslint-disable-next-line @typescript-eslint/no-require-imports
export const simulator = simulatorAddon && require(simulatorAddon).simulator;

const hasMetal = onMac ? process.arch === 'arm64' : Boolean(simulator);

/** METAL_KV_TEST_BACKENDS names the backends to test. One that cannot be opened then fails. */
export const BACKENDS =
  process.env.METAL_KV_TEST_BACKENDS?.split(',') ?? (hasMetal ? ['cpu', 'metal'] : ['cpu']);

/** The environment in which `openDevice()` opens that backend, for child processes and workers. */
export function environmentFor(backend) {
  const addon = backend === 'metal' && simulatorAddon ? { METAL_KV_ADDON: simulatorAddon } : {};
  // The GPUs of virtual machines have no SIMD-group matrices, and every process would say so.
  const NODE_OPTIONS = `${process.env.NODE_OPTIONS ?? ''} --disable-warning=METAL_KV_FALLBACK`;
  return { ...process.env, ...addon, NODE_OPTIONS, METAL_KV_BACKEND: backend };
}

/** A device that the caller disposes. */
export function openBackend(backend, options = {}) {
  const saved = process.env;
  process.env = environmentFor(backend);
  try {
    return openDevice(options);
  } finally {
    process.env = saved;
  }
}

/** Gives `open(backend, options)`, whose devices must be empty when each test ends. */
export function trackDevices() {
  const devices = [];
  afterEach(() => {
    const open = devices.splice(0).filter((device) => !device.disposed);
    try {
      for (const device of open) device.synchronize();
      expect(open.map((device) => device.memory().usedBytes)).toEqual(open.map(() => 0));
    } finally {
      for (const device of open) device.dispose();
    }
    if (simulator) expect(simulator.violations()).toEqual([]);
  });
  return (backend, options = {}) => {
    devices.push(openBackend(backend, options));
    return devices.at(-1);
  };
}

/** `describe` once for each backend. `body` gets `open(options)` and the backend's name. */
export function describeBackends(name, body) {
  describe.each(BACKENDS)(`${name} (%s)`, (backend) => {
    const open = trackDevices();
    body((options = {}) => open(backend, options), backend);
  });
}

function describeIf(condition) {
  return (name, body) =>
    (condition ? describe : describe.skip)(name, () => {
      const open = trackDevices();
      afterEach(() => simulator?.reset());
      body((options = {}, backend = 'metal') => open(backend, options));
    });
}

/** For tests that run on a Mac too. `body` gets `open(options, backend = 'metal')`. */
export const describeMetal = describeIf(BACKENDS.includes('metal'));

/** For tests that need the simulator's counters or faults. */
export const describeSimulated = describeIf(BACKENDS.includes('metal') && simulator);
