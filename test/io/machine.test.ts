import { mkdirSync, writeFileSync } from 'node:fs';
import os from 'node:os';
import { dirname } from 'node:path';
import { openDevice } from 'metal-kv';
import { usableCores, usableMemory } from '../../lib/util/machine';
import { useScratchDirectory } from '../support/scratch';
import { GiB } from '../support/values';

const scratch = useScratchDirectory();
afterEach(() => jest.restoreAllMocks());

const version1 = (folder, quota) => ({
  [`${folder}/cpu.cfs_quota_us`]: quota,
  [`${folder}/cpu.cfs_period_us`]: 100000,
});

// What /proc/self/cgroup says, and the files under /sys/fs/cgroup.
test.each([
  ['no control groups', 16, '', {}],
  ['no quota', 16, '0::/', { 'cpu.max': 'max 100000' }],
  ['a quota', 2, '0::/', { 'cpu.max': '250000 100000' }],
  ['less than a core', 1, '0::/', { 'cpu.max': '10000 100000' }],
  ['more than the machine', 16, '0::/', { 'cpu.max': '6400000 100000' }],
  ['a tighter parent', 3, '0::/a/b', { 'a/cpu.max': '150000 50000', 'a/b/cpu.max': '8000 1000' }],
  ["another group's quota", 16, '0::/a', { 'b/cpu.max': '100000 100000' }],
  ['version 1', 4, '5:cpuset:/b\n4:cpu,cpuacct:/a\n0::/', version1('cpu/a', 400000)],
  ['version 1 with no quota', 16, '4:cpu:/', version1('cpu', -1)],
  ['version 1 with its own group as the top', 2, '4:cpu:/docker/1f', version1('cpu', 200000)],
])('of 16 cores, %s leaves %d', (_, cores, groups, files) => {
  jest.spyOn(os, 'availableParallelism').mockReturnValue(16);
  const write = (path, text) => {
    mkdirSync(dirname(scratch(path)), { recursive: true });
    writeFileSync(scratch(path), `${text}\n`);
  };
  if (groups) write('proc/self/cgroup', groups);
  for (const [path, text] of Object.entries(files)) write(`sys/fs/cgroup/${path}`, text);
  expect(usableCores(scratch())).toBe(cores);
});

// Versions of Node say "no limit" in these three ways.
test.each([undefined, 0, 2 ** 64])("a memory limit of %s leaves all of the machine's", (limit) => {
  jest.spyOn(process, 'constrainedMemory').mockReturnValue(limit);
  expect(usableMemory()).toBe(os.totalmem());
});

test("a device takes half of the container's memory", () => {
  jest.spyOn(process, 'constrainedMemory').mockReturnValue(GiB);
  using device = openDevice({ backend: 'cpu' });
  expect(device.memory().limitBytes).toBe(GiB / 2);
});
