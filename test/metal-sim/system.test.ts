// What macOS does around the GPU: the watchdog, the working set, residency, and ordering queues.

import { describeSeeded, expectCaught, run, simulator, wordsOf } from './seeded/addon';

describeSeeded('the simulated watchdog', () => {
  test.each([
    ['long arithmetic', { watchdogMultiplyAdds: 2 * 1920 }],
    ['long products', { watchdogMultiplyAdds: 2 * 4096 }],
    ['long fills', { watchdogBytes: 2 * 4096 }],
  ])('ends %s, unless two command buffers share the work', (name, limit) => {
    simulator.configure(limit);
    expect(run(name, false).error).toBeUndefined();
    expect(run(name, true).error).toMatch(/^Impacting Interactivity \(0000000e:/);
    simulator.configure({ watchdogError: 'timeout' });
    expect(run(name, true).error).toMatch(/^Caused GPU Timeout Error \(00000002:/);
  });

  test('does not wait for a dispatch to end', () => {
    simulator.configure({ watchdogBytes: 1000 });
    expect(run('endless grid').error).toMatch(/Interactivity/);
    expect(simulator.counters().work.deviceBytesRead).toBe(1024);
  });
});

describeSeeded('the simulated working set', () => {
  const [PAGE, MIB] = [2 ** 14, 2 ** 20];

  test('counts whole pages, and what the rest of the process holds', () => {
    simulator.configure({ allocatedByOthers: 5, recommendedMaxWorkingSetSize: MIB + PAGE + 5 });
    expect(wordsOf('working set', 2)).toEqual([MIB + PAGE + 5, MIB]);
  });

  test('lets an allocation pass it, and fails the work that follows', () => {
    simulator.configure({ allocatedByOthers: 6, recommendedMaxWorkingSetSize: MIB + PAGE + 5 });
    expect(run('working set', true).error).toMatch(/^Insufficient Memory \(00000008:/);
    expect(wordsOf('working set', 2)).toEqual([PAGE + 6, 0]);
  });
});

describeSeeded('simulated residency sets', () => {
  test.each([false, true])('hold what was committed (on a queue: %s)', (onQueue) => {
    const aliveAndResident = [
      [2, 0],
      [2, 1],
      [2, 2],
      [2, 2],
      [1, 1],
      [1, 0],
    ];
    expect(wordsOf('residency', 12, onQueue)).toEqual(aliveAndResident.flat());
    expect(simulator.counters().residencyCommits).toBe(3);
  });

  test.each([{ macOS: 14 }, { profile: 'paravirtual' }] as const)('are missing with %j', (old) => {
    expect(run('unchecked residency set', true).error).toBeUndefined();
    simulator.configure(old);
    expectCaught('unchecked residency set', /needs macOS 15, and a GPU of family Apple6/);
  });

  test('may be nil', () => {
    simulator.configure({ nilFrom: 'newResidencySet' });
    expect(run('unchecked residency set').error).toBe('no residency set');
  });

  test('are at most 32 to a queue', () => {
    expectCaught('33 residency sets', /more than 32 residency sets/);
  });
});

describeSeeded('simulated queues', () => {
  describe.each([false, true])('that are eager: %s', (eager) => {
    beforeEach(() => simulator.configure({ eager }));

    test.each([
      ['missing event wait', /words races with work on another queue/],
      ['early signal', /words races with work on another queue/],
      ['signal in a later command buffer', /words races with work on another queue/],
      ['wait in an earlier command buffer', /words races with work on another queue/],
      ['commit before the wait', /words races with work on another queue/],
      ['overlapping ranges', /races with work on another queue/],
      ['untracked encoders', /words is untracked, and races with an earlier encoder/],
      ['untracked command buffers', /words is untracked, and races with an earlier encoder/],
    ])('race with this fault: %s', (name, violation) => {
      expect(wordsOf(name, 3)).toEqual([2, 3, 4]);
      simulator.drain();
      expectCaught(name, violation);
    });

    test('go on when the host signals', () => {
      expect(wordsOf('signal from the host', 2)).toEqual([101, 7]);
    });
  });

  test.each([
    ['no signal', /waits for an event to reach 2, which nothing signals/],
    ['queues that wait for each other', /which nothing signals/],
  ])('time out with this fault: %s', (name, violation) => {
    simulator.configure({ eventTimeoutMs: 1 });
    for (const { error } of expectCaught(name, violation)) expect(error).toMatch(/GPU Timeout/);
  });

  test('never lower an event', () => {
    expect(wordsOf('falling event', 1)).toEqual([2]);
  });

  test('refuse an event inside an encoder', () => {
    expectCaught('event in an encoder', /encodeSignalEvent while another encoder is open/);
  });
});
