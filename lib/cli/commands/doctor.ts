import * as os from 'node:os';
import { findAddon } from '../../device/addon';
import type { Backend } from '../../device/context';
import { type Device, openDevice } from '../../device/device';
import { messageOf } from '../../util/errors';
import { usableCores, usableMemory } from '../../util/machine';
import { type Command, EXIT } from '../command';
import { faultOf, KERNEL_CHECKS } from '../doctor/checks';
import { faultOfSaving } from '../doctor/saving';
import { measureSpeed, WORKLOAD } from '../doctor/speed';
import { formatBytes, formatCount } from '../format';
import { print } from '../terminal';
import { version } from '../version';

/** Prints as it goes, so that the report of a crash shows how far it came. */
class Report {
  problems = 0;

  section(title: string): void {
    print(`\n${title}`);
  }

  row(label: string, text: string): void {
    print(`  ${label.padEnd(24)}${text.replaceAll('\n', '\n    ')}`);
  }

  problem(label: string, text: string): void {
    this.problems++;
    this.row(label, `FAILED: ${text}`);
  }

  verdict(check: string, fault: string | undefined): void {
    if (fault) this.problem(check, fault);
    else this.row(check, 'ok');
  }

  /** Gives `undefined` if `work` throws, which is a problem. */
  attempt<T>(label: string, work: () => T): T | undefined {
    try {
      return work();
    } catch (error) {
      this.problem(label, messageOf(error));
      return undefined;
    }
  }
}

function describeSystem(report: Report): void {
  const processor = os.cpus().at(0)?.model.trim() ?? 'unknown';
  report.section('System');
  report.row('Platform', `${os.type()} ${os.release()}, ${os.machine()}`);
  const { bun, node } = process.versions;
  report.row(bun ? 'Bun' : 'Node', `v${bun ?? node} for ${process.arch}`);
  report.row('Processor', `${processor}, ${formatCount(usableCores(), 'core')}`);
  report.row('Memory', formatBytes(usableMemory()));
  for (const name of ['METAL_KV_ADDON', 'METAL_KV_BACKEND', 'METAL_KV_CPU_ISA']) {
    if (process.env[name]) report.row(name, process.env[name]);
  }
}

function whyNoMetal(): string | undefined {
  if (process.platform !== 'darwin') return 'it needs macOS';
  if (process.arch === 'arm64') return undefined;
  return os.cpus().at(0)?.model.includes('Apple')
    ? 'this Node runs under Rosetta. Install the arm64 one'
    : 'it needs Apple Silicon';
}

/** The CPU backend's plain C++ kernels, with none of the tuned instructions. */
function openReference(): Device {
  const chosen = process.env.METAL_KV_CPU_ISA ?? '';
  process.env.METAL_KV_CPU_ISA = 'portable';
  try {
    return openDevice({ backend: 'cpu', threads: 1 });
  } finally {
    process.env.METAL_KV_CPU_ISA = chosen;
  }
}

function checkKernels(report: Report, device: Device): void {
  using reference = openReference();
  if (device.backend === 'cpu' && !reference.name.includes('portable')) {
    // Bun hides changes of `process.env` from addons, so the kernels would meet only themselves.
    return report.row('Kernels', 'not checked: run doctor with Node for that');
  }
  report.row('Checked against', reference.name);
  for (const check of KERNEL_CHECKS) {
    const fault = faultOf(check, device, reference);
    const kernels = device.backend === 'metal' ? ` (${check.kernels.join(', ')})` : '';
    report.verdict(`  ${check.name}`, fault && fault + kernels);
  }
}

async function examine(report: Report, backend: Backend, simulated: boolean): Promise<void> {
  using device = report.attempt('Device', () => openDevice({ backend }));
  if (!device) return;
  const { maxBufferBytes, workingSetBytes } = findAddon().addon.describe(device.handle);
  report.row('Device', device.name + (simulated ? ' (SIMULATED: this is no GPU)' : ''));
  if (backend === 'metal') {
    report.row('Working set', formatBytes(workingSetBytes));
    report.row('Largest buffer', formatBytes(maxBufferBytes));
  }
  report.row('Default memory limit', formatBytes(device.memory().limitBytes));

  checkKernels(report, device);
  report.verdict('Save and load', await faultOfSaving(device));

  if (simulated) return report.row('Speed', 'not measured: a simulator says nothing of hardware');
  report.row('Workload', WORKLOAD);
  report.attempt('Speed', () => report.row('Speed', measureSpeed(device)));
}

export const command: Command = {
  description: `\
Prints the platform, each device and its limits, checks every kernel against the
CPU backend's portable code, saves and loads a cache, and measures decode
attention for a moment. Paste the output into a bug report. If anything fails,
the exit code is 1.`,
  operands: [],
  options: {},

  async run() {
    const report = new Report();
    print(`metal-kv ${version()}`);
    describeSystem(report);
    const found = report.attempt('Addon', findAddon);
    if (found) {
      report.row('Addon', found.path);
      const simulated = 'simulator' in found.addon;
      const absence = simulated ? undefined : whyNoMetal();
      report.section('Metal');
      if (absence) report.row('Device', `none: ${absence}`);
      else await examine(report, 'metal', simulated);
      report.section('CPU');
      await examine(report, 'cpu', false);
      if (process.env.METAL_KV_BACKEND && report.problems === 0) {
        report.attempt('METAL_KV_BACKEND', () => openDevice().dispose());
      }
    }
    const { problems } = report;
    report.section(problems ? `Found ${formatCount(problems, 'problem')}.` : 'All is well.');
    return problems ? EXIT.failed : EXIT.ok;
  },
};
