// What docs/api.md promises under "Getting the same bits every time".

import { KVCache } from 'metal-kv';
import { describeBackends } from '../support/devices';
import { seeded } from '../support/random';
import { randomInput } from '../support/values';

describeBackends('a request in a cache of its own', (open, backend) => {
  // Long enough that a row is divided among threads, or threadgroups.
  const chunks = backend === 'cpu' ? 40 : 6;

  function answer(dtype, hasNeighbour) {
    const device = open({ threads: 4 });
    const random = seeded(1);
    using cache = new KVCache(device, { kvHeads: 2, headDim: 64, dtype });
    using neighbour = cache.makeEmptyBatch();
    for (let chunk = 0; chunk < chunks; chunk++) {
      const tokens = randomInput([1, 100, 2, 64], random);
      cache.append(tokens, tokens);
      if (hasNeighbour) neighbour.append(tokens, tokens);
    }
    const queries = randomInput([1, 1, 8, 64], random);
    if (hasNeighbour) neighbour.attend(queries).dispose();
    using out = cache.attend(queries);
    return out.readInto(new Uint8Array(out.byteLength));
  }

  test.each(['f16', 'q8'])('gets the same bits in %s, whatever else the device does', (dtype) => {
    const alone = answer(dtype, false);
    expect(alone.some(Boolean)).toBe(true);
    expect(answer(dtype, true)).toEqual(alone);
  });
});
