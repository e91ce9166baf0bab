import { Tally } from '../../lib/memory/tally';
import { range } from '../support/lists';
import { makeRoll } from '../support/random';
import { KiB } from '../support/values';
import { Rig } from './rig';

test('tallies of the same pages each count a page once, whichever came first', () => {
  const pages = new Rig().take([{ kind: 'pages', bytes: KiB, count: 3 }]).map(({ page }) => page);
  const holders = range(0, 3).map(() => ({ tally: new Tally(), held: [] }));
  const roll = makeRoll(1);
  for (let step = 0; step < 2000; step++) {
    const { tally, held } = holders[roll(holders.length)];
    if (roll(6) < held.length) {
      tally.count(held.splice(roll(held.length), 1)[0], -1);
    } else {
      held.push(pages[roll(pages.length)]);
      tally.count(held.at(-1), 1);
    }
    expect(tally.bytes).toBe(new Set(held).size * KiB);
  }
});
