import { seeded } from '../support/random';

/** Groups of 32 values, each of its own magnitude, some level and some with special values. */
export function awkwardGroups(count) {
  const random = seeded(3);
  const specials = [NaN, Infinity, -Infinity, -0, 1e-45, -(2 ** -100), 65520, -3e38];
  const data = new Float32Array(32 * count);
  for (let group = 0; group < count; group++) {
    const magnitude = 2 ** (group % 2 ? random() * 260 - 135 : random() * 50 - 30);
    const [offset, spread] = [group % 3 ? 0 : magnitude * 9, group % 11 ? magnitude : 0];
    for (let i = 0; i < 32; i++) data[32 * group + i] = offset + spread * (random() * 2 - 1);
    if (group % 5 === 0) data[32 * group + (group % 32)] = specials[(group / 5) % specials.length];
  }
  return data;
}
