import { costRow, sample, skippedRow, speedRow } from '../../bench/harness';
import { withResults } from '../../bench/report/docs';

const beside = (value) => ({ work: 'work', reference: { name: 'peer', value } });

describe('sampling', () => {
  it('lets contenders take turns, each round from another', async () => {
    let order = '';
    const contender = (name) => () => (order += name).length;
    await sample({ a: contender('a'), b: contender('b'), c: contender('c') }, { rounds: 2 });
    expect(order).toBe('abc' + 'bca' + 'cab');
  });

  it('gives the median, without the warm-up', async () => {
    const times = [1000, 10, 2, 90, 4];
    expect(await sample({ a: () => times.shift() }, { rounds: 4, warmUp: 1 })).toEqual({ a: 7 });
  });
});

describe('rows', () => {
  it('take a shorter time and a higher rate for more speed', () => {
    const figures = { ...beside(6), ours: 2, target: 2 };
    expect(speedRow({ ...figures, unit: 's' })).toMatchObject({ ratio: 3, met: true });
    expect(speedRow({ ...figures, unit: 'B/s' })).toMatchObject({ ratio: 1 / 3, met: false });
  });

  it('take the target of a cost as an upper bound', () => {
    expect(costRow({ ...beside(2), ours: 6, unit: 'B', target: 3 }).met).toBe(true);
    expect(costRow({ ...beside(2), ours: 7, unit: 'B', target: 3 }).met).toBe(false);
  });

  it('miss their target if the figure is not a number', () => {
    expect(speedRow({ ...beside(1), ours: NaN, unit: 's', target: 1 }).met).toBe(false);
  });
});

describe('the page of results', () => {
  const order = ['one', 'two', 'three'];
  const empty = 'before\n<!-- begin results -->\n<!-- end results -->\nafter';
  const result = (name, reason, failed = false) => {
    return { name, title: name, setting: '', rows: [skippedRow('work', reason)], failed };
  };

  it('keeps its own text, and the tables of suites that did not run or failed', () => {
    const old = withResults(empty, [result('one', 'old 1'), result('three', 'old 3')], order);
    const page = withResults(old, [result('two', 'new 2'), result('three', 'new 3', true)], order);
    const found = page.match(/before|after|(old|new) \d/g);
    expect(found).toEqual(['before', 'old 1', 'new 2', 'old 3', 'after']);
  });

  it('replaces the table of a suite that ran again', () => {
    const old = withResults(empty, [result('one', 'old')], order);
    const again = [result('one', 'new')];
    expect(withResults(old, again, order)).toBe(withResults(empty, again, order));
  });
});
