import { ModelCache, RecurrentCache } from 'metal-kv';
import { labels, tinyCache, write } from '../support/counting';
import { describeBackends } from '../support/devices';
import { expectError } from '../support/errors';
import { range } from '../support/lists';
import { take } from '../support/values';
import { bounds, disposeAll } from './helpers';

describeBackends('RecurrentCache', (open) => {
  const make = (device) => new RecurrentCache(device, { shapes: [[1]] });
  const stateOf = (cache) => take(cache.fetch().states[0]);
  const after = (tokens, label) => ({ tokens, states: [Float32Array.of(label)] });

  test('it fetches into tensors of the caller, who keeps them', () => {
    const device = open();
    using cache = new RecurrentCache(device, { shapes: [[1], [1]] });
    cache.update([Float32Array.of(1), Float32Array.of(2)], 3);
    using out = cache.fetch();
    cache.update([Float32Array.of(4), Float32Array.of(5)], 3);
    const { usedBytes } = device.memory();
    const again = cache.fetch({ out });
    expect(device.memory().usedBytes).toBe(usedBytes);
    again.dispose();
    expect(out.states.map((state) => state.toFloat32Array()[0])).toEqual([4, 5]);

    const [first] = out.states;
    const fetchInto = (states) => () => cache.fetch({ out: { states } });
    expectError(fetchInto([first]), 'ERR_SHAPE_MISMATCH', /length of out.states/);
    expectError(fetchInto([first, first]), 'ERR_INVALID_ARGUMENT', /a separate tensor/);
    expectError(fetchInto([first, undefined]), 'ERR_INVALID_ARGUMENT', /out.states\[1\]/);
  });

  test('it holds one state of each shape and type, however many tokens it has seen', () => {
    const device = open();
    using cache = new RecurrentCache(device, { shapes: [[3], [2, 2]], dtype: ['f16', 'f32'] });
    expectError(() => cache.fetch(), 'ERR_STATE');
    for (const step of range(0, 5))
      cache.update([Float32Array.of(step, 0, 0.1), Float32Array.of(0.1, 0, 0, step)], 10);
    expect([
      cache.offset,
      cache.byteLength,
      cache.projectedBytes(99),
      cache.bytesPerToken(),
    ]).toEqual([50, 22, 22, 0]);
    expect(device.memory().usedBytes).toBe(24);
    using current = cache.fetch();
    expect(current.states).toMatchObject([
      { shape: [1, 3], dtype: 'f16' },
      { shape: [1, 2, 2], dtype: 'f32' },
    ]);
    expect(current.states.map(take)).toEqual([
      [4, 0, 0.0999755859375],
      [Math.fround(0.1), 0, 0, 4],
    ]);
    expectError(
      () => cache.update([new Float32Array(3)], 1),
      'ERR_SHAPE_MISMATCH',
      /length of states/,
    );
    expectError(
      () => cache.update([new Float32Array(3), { data: [0, 0, 0, 0], shape: [1, 4] }], 1),
      'ERR_SHAPE_MISMATCH',
      /states\[1\]/,
    );
  });

  test('it goes back only to the exact end of a snapshot, or to nothing', () => {
    using cache = make(open());
    write(cache, range(0, 10));
    using snapshot = cache.snapshot();
    write(cache, range(10, 15));
    expect([cache.rewind(10), cache.restore(snapshot, 9), cache.restore(snapshot)]).toEqual([
      false,
      false,
      true,
    ]);
    expect([stateOf(cache), cache.rewind(0), cache.byteLength]).toEqual([[9], true, 0]);
  });

  test('nextBoundary says where a state is needed, and intermediates supply it', () => {
    using cache = make(open());
    expect(cache.nextBoundary()).toBeNull();
    cache.prepareSnapshots([4, 6, 9]);
    expect(cache.nextBoundary()).toBe(4);
    cache.update([Float32Array.of(80)], 8, { intermediates: [after(2, 20), after(4, 40)] });
    expect(cache.nextBoundary()).toBe(9);
    cache.update([Float32Array.of(90)], 1);
    const snapshots = cache.takeSnapshots();
    expect(bounds(snapshots)).toEqual([[0, 4], null, [6, 9]]);
    expect([cache.restore(snapshots[0]), stateOf(cache)]).toEqual([true, [40]]);
    disposeAll(snapshots);
    expectError(
      () => cache.update([Float32Array.of(0)], 5, { intermediates: [after(3, 0), after(2, 0)] }),
      'ERR_INVALID_ARGUMENT',
      /ascending/,
    );
  });

  test('a rollback to where it has no state is refused before any layer moves', () => {
    const device = open();
    using model = new ModelCache([tinyCache(device), make(device)]);
    write(model, range(0, 5));
    model.specRoundBegin();
    expect(model.nextBoundary()).toBe(6);
    write(model, [5, 6]);
    write(model, [7, 8]);
    expectError(() => model.specRoundRollback(3), 'ERR_STATE', /no state at position 8/);
    expect(model.layers.map((layer) => layer.offset)).toEqual([9, 9]);
    model.specRoundRollback(2);
    expect([labels(model.layers[0]), stateOf(model.layers[1])]).toEqual([[range(0, 7)], [6]]);
  });
});
