import { faultOf, KERNEL_CHECKS } from '../../lib/cli/doctor/checks';
import { BACKENDS, describeSimulated, environmentFor, simulator } from '../support/devices';
import { declaredKernels } from '../support/kernels';
import { metalKv } from './run';

const SPEED = /Speed +[\d.]+ ms a step, reading K\/V at [\d.]+ GB\/s/;

/** Runs the command, and splits what it prints at its headings. */
function doctor(backend, settings = {}) {
  const env = { ...environmentFor(backend), ...settings };
  const { status, stdout, stderr } = metalKv(['doctor'], { env });
  expect(stderr).toBe('');
  const [, system, metal, cpu] = stdout.split(/^(?:System|Metal|CPU)\n/m);
  return { status, stdout, system, metal, cpu };
}

const passesIn = (section) => section.match(/ ok$/gm)?.length;
/** The kernels, and then saving and loading. */
const CHECKS = KERNEL_CHECKS.length + 1;

/** The GPU of a virtual machine has no SIMD-group matrices, so the general kernel does that work. */
const asRunOn = (device, kernel) =>
  kernel === 'kv_attend_matrix' && /Paravirtual/.test(device.name) ? 'kv_attend_tile' : kernel;

test('finds all well, and times only what is real', () => {
  const { status, stdout, system, metal, cpu } = doctor(BACKENDS.at(-1));
  expect(stdout).toMatch(/\nAll is well\.\n$/);
  expect(status).toBe(0);
  expect(system).toContain(`${process.version} for ${process.arch}`);
  expect(cpu).toMatch(/Checked against +CPU \(portable\)/);
  expect(passesIn(cpu)).toBe(CHECKS);
  expect(cpu).toMatch(SPEED);
  if (!BACKENDS.includes('metal')) return;
  expect(passesIn(metal)).toBe(CHECKS);
  expect(metal).toMatch(/Largest buffer +[\d.]+ [MG]iB/);
  expect(metal).toMatch(simulator ? /SIMULATED[^]*Speed +not measured/ : SPEED);
});

test('describes the system and the failure when the addon does not load', () => {
  const { status, system } = doctor('cpu', { METAL_KV_ADDON: '/nowhere/metal_kv.node' });
  expect(status).toBe(1);
  expect(system).toMatch(/Processor[^]*Addon +FAILED[^]*\/nowhere\/metal_kv.node: not there/);
});

test('fails where METAL_KV_BACKEND names no backend', () => {
  const env = { ...environmentFor('cpu'), METAL_KV_BACKEND: 'cuda' };
  const { status, stdout } = metalKv(['doctor'], { env });
  expect([status, stdout]).toEqual([1, expect.stringMatching(/METAL_KV_BACKEND .*'cuda'/)]);
});

test('fails on a Node that cannot save, as 22.1 has no zlib.crc32', () => {
  const NODE_OPTIONS = `--import "data:text/javascript,import z from 'node:zlib'; delete z.crc32"`;
  const { status, cpu } = doctor('cpu', { NODE_OPTIONS });
  expect(cpu).toMatch(/Save and load +FAILED: .*crc32/);
  expect(status).toBe(1);
});

test('has a check for every kernel but the one that opening a device runs', () => {
  const checked = KERNEL_CHECKS.flatMap((check) => check.kernels);
  expect(new Set([...checked, 'kv_probe'])).toEqual(new Set(declaredKernels()));
});

describeSimulated('on the simulator', (open) => {
  const pairs = KERNEL_CHECKS.flatMap((check) => check.kernels.map((k) => [check.name, k, check]));
  test.each(pairs)('"%s" runs %s', (_, kernel, check) => {
    const device = open();
    simulator.resetCounters();
    check.run(device);
    expect(Object.keys(simulator.counters().kernels)).toContain(asRunOn(device, kernel));
  });

  // These two write scores, and the same wrong bit in every score can leave the ranking right.
  const visible = pairs.filter(([, kernel]) => !/topk_(score|choose)/.test(kernel));
  test.each(visible)('"%s" notices a wrong %s', (_, kernel, check) => {
    const [device, reference] = [open(), open({}, 'cpu')];
    check.run(device); // A fast kernel that is wrong from the start would be replaced.
    simulator.configure({ wrongKernel: asRunOn(device, kernel), quiet: true });
    const fault = faultOf(check, device, reference);
    simulator.violations(); // A wrong kernel can lead the next one out of bounds.
    expect(fault).toEqual(expect.any(String));
  });

  test.each([
    [{ wrongKernel: 'kv_ring' }, /sliding ring +FAILED: value \d+ is .*, not .* \(kv_ring\)/],
    [{ compileError: 'unknown type name' }, /Device +FAILED: [^]*unknown type name/],
  ])('reports %j, and goes on to the CPU', (fault, message) => {
    const METAL_SIM = JSON.stringify({ ...JSON.parse(process.env.METAL_SIM ?? '{}'), ...fault });
    const { status, metal, cpu } = doctor('metal', { METAL_SIM });
    expect(metal).toMatch(message);
    expect(passesIn(cpu)).toBe(CHECKS);
    expect(cpu).toMatch(/Found 1 problem\./);
    expect(status).toBe(1);
  });
});
