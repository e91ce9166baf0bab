// Long work in steps: a few at once, with turns of the event loop in between.

import { setImmediate } from 'node:timers/promises';

const TURN_MS = 2;

/** Gives a function to await between steps, which lets the event loop turn when that is due. */
export function pacer(): () => Promise<void> {
  let lastTurn = performance.now();
  return async () => {
    if (performance.now() - lastTurn < TURN_MS) return;
    await setImmediate();
    lastTurn = performance.now();
  };
}

export function groupsOf<T>(items: readonly T[], size: number): T[][] {
  const count = Math.ceil(items.length / size);
  return Array.from({ length: count }, (_, i) => items.slice(i * size, (i + 1) * size));
}

/** How many results of `overlapped` exist at once, with the one that the caller has. */
const IN_FLIGHT = 4;

/** The result of `work` for each item, in order, with a few under way at once. None outlives it. */
export async function* overlapped<Item, Result>(
  items: Iterable<Item>,
  work: (item: Item) => Promise<Result>,
): AsyncGenerator<[Item, Result]> {
  const running: Promise<[Item, Result]>[] = [];
  const start = async (item: Item): Promise<[Item, Result]> => [item, await work(item)];
  try {
    for (const item of items) {
      const task = start(item);
      task.catch(() => {}); // It is awaited in its turn.
      running.push(task);
      if (running.length === IN_FLIGHT) yield await (running.shift() as typeof task);
    }
    for (let task; (task = running.shift());) yield await task;
  } finally {
    await Promise.allSettled(running);
  }
}

/** `overlapped`, for work that has no result. */
export async function forEachOverlapped<Item>(
  items: Iterable<Item>,
  work: (item: Item) => Promise<void>,
): Promise<void> {
  const pause = pacer();
  const tasks = overlapped(items, work);
  while (!(await tasks.next()).done) await pause();
}

/** Hands out `count` buffers in turn, so that some are read or written while one is worked on. */
export function rotatingBuffers(count = IN_FLIGHT): (bytes: number) => Buffer {
  const buffers = Array.from({ length: count }, () => Buffer.alloc(0));
  let turn = 0;
  return (bytes) => {
    turn = (turn + 1) % count;
    if (buffers[turn].length < bytes) buffers[turn] = Buffer.allocUnsafeSlow(bytes);
    return buffers[turn].subarray(0, bytes);
  };
}
