// States through a PrefixCache, with rows wider than those of the tiny models that the engine runs.

import { readFileSync } from 'node:fs';

import { DiskStore, PrefixCache } from '../../lib';
import { Shelf } from '../../lib/adapters/llama/shelf';
import { StateFile } from '../../lib/adapters/llama/state-file';
import { expectSameBytes } from '../support/bytes';
import { describeBackends } from '../support/devices';
import { range } from '../support/lists';
import { useScratchDirectory } from '../support/scratch';
import { buildState, words } from './synthetic';

const scratch = useScratchDirectory();

describeBackends('a shelf', (open) => {
  test.each([
    ['several to a page', { layers: 5, keyBytes: 10_000, valueBytes: 6000 }],
    ['each wider than a page should be', { layers: 2, keyBytes: 40_000, valueBytes: 0 }],
    ['transposed', { layers: 3, keyBytes: 16_384, valueBytes: 32, transposed: true }],
  ])('gives back the state of a prefix from a store, with rows %s', async (_, shape) => {
    const stateOf = (length) =>
      Buffer.concat([
        words(0x67677371, 3, length, ...range(0, length)),
        buildState({ ...shape, streams: [range(0, length)], header: 'none', tail: words() }),
      ]);
    const store = new DiskStore({ directory: scratch('store'), maxBytes: 2 ** 26 });
    using prefixes = new PrefixCache(open(), { maxBytes: 0, namespace: 'test', store });
    using saved = await StateFile.create(({ handle }) => handle.write(stateOf(70)));
    const layout = await saved.read(async (state) => state.layout);
    const shelf = new Shelf(
      prefixes,
      { layout, window: undefined, tailBytes: 0, identity: '' },
      '',
    );
    await shelf.put(saved);
    await prefixes.flush();
    using taken = await shelf.take([...range(0, 67), 999], 0);
    expectSameBytes(readFileSync(taken.path), stateOf(67));
  });
});
