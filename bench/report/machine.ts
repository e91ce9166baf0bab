// What the figures were measured on.

import { availableParallelism, cpus, loadavg, totalmem, type } from 'node:os';

import { openBenchDevice } from '../support/device';
import { PEERS, versionOf } from '../support/peers';

/** Facts by their label. */
export type Machine = Record<string, string>;

export function describeMachine(): Machine {
  using device = openBenchDevice();
  const memory = `${Math.round(totalmem() / 2 ** 30)} GiB`;
  return {
    Machine: `${cpus()[0].model.trim()}, ${availableParallelism()} cores, ${memory}`,
    System: `${type()} ${process.arch}, Node ${process.versions.node}`,
    Device: device.name,
    ...Object.fromEntries(PEERS.map((peer) => [peer, versionOf(peer) ?? 'not installed'])),
  };
}

/** Whether more work wanted to run than there are cores. A suite itself keeps two busy at most. */
export function loadWarning(): string | undefined {
  const [load] = loadavg();
  if (load <= Math.max(availableParallelism(), 2.5)) return undefined;
  return `Other work was running (load ${load.toFixed(1)}), so these times are not reliable.`;
}

export function formatMachine(machine: Machine): string {
  return Object.entries(machine)
    .map(([label, fact]) => `- ${label}: ${fact}`)
    .join('\n');
}
