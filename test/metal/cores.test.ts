// Only a Mac tells its kinds of cores apart, so here the addon is made to say that it has some.

import { loadAddon } from '../../lib/device/addon';
import { openBackend } from '../support/devices';

afterEach(() => jest.restoreAllMocks());

test.each([
  [{}, 3],
  [{ threads: 5 }, 5],
])('with 3 performance cores and %j, the CPU backend takes %i threads', (options, threads) => {
  const addon = loadAddon();
  jest.replaceProperty(addon, 'performanceCores', 3);
  const open = jest.spyOn(addon, 'open');
  openBackend('cpu', options).dispose();
  expect(open.mock.calls.map((call) => call.slice(0, 2))).toEqual([['cpu', threads]]);
});
