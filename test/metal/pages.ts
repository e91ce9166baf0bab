// Tokens in pages outside any cache, so that a test can lay them out and move them as it likes.

import { Driver, rawBytes } from '../../lib/device/driver';
import { clip, PageShape } from '../../lib/memory/page';
import type { Block } from '../../lib/memory/slab';
import { range } from '../support/lists';

const blockAt = (buffer, offset) => ({ slab: { buffer }, offset }) as Block;

/** `count` tokens from position 0, in pages that go round `buffers` of a rig's buffers. */
export class Pages {
  driver: Driver;
  extents;

  constructor(
    readonly rig,
    readonly planes,
    readonly count: number,
    { pageTokens = 8, buffers = 1 } = {},
  ) {
    this.driver = new Driver(rig.addon, rig.handle);
    const shape = new PageShape(planes, pageTokens);
    const stride = 4 * Math.ceil(shape.bytes / 4);
    const pages = Math.ceil(count / pageTokens);
    const homes = range(0, buffers).map(() => rig.allocate(stride * Math.ceil(pages / buffers)));
    this.extents = range(0, pages).map((i) => ({
      page: { block: blockAt(homes[i % buffers], stride * Math.floor(i / buffers)), shape },
      slot: 0,
      start: i * pageTokens,
      end: Math.min(count, (i + 1) * pageTokens),
    }));
  }

  slice(start, end) {
    const overlapping = this.extents.filter((extent) => extent.start < end && extent.end > start);
    return overlapping.map((extent) => clip(extent, start, end));
  }

  /** The stored bytes of each plane. */
  read() {
    return this.planes.map(({ tokenBytes }, plane) => {
      const bytes = Buffer.alloc(this.count * tokenBytes);
      this.driver.download(rawBytes(this.rangesOf(plane), bytes));
      return bytes;
    });
  }

  upload(planes) {
    planes.forEach((bytes, plane) => this.driver.upload(rawBytes(this.rangesOf(plane), bytes)));
  }

  /** Stores the first of `values` in each plane, through a kernel. */
  write(values, { layout = 'BTHD', ring = undefined, position = 0 } = {}) {
    const move = this.moveOf('f32', layout);
    for (const tensor of move.tensors) {
      const host = values.subarray(0, this.count * tensor.heads * tensor.dim);
      const ranges = [{ block: tensor.source, offset: 0, bytes: host.byteLength }];
      this.driver.upload({ ranges, deviceType: 'f32', host, hostType: 'f32' });
    }
    const extents = this.extents.map((extent) => ({
      ...extent,
      start: extent.start + position,
      end: extent.end + position,
    }));
    this.driver.write({ ...move, rows: [{ row: 0, column: 0, extents }] }, ring);
  }

  /** The bytes of a tensor for each plane. */
  fetch({ dtype = 'f32', layout = 'BTHD', pad = 0 } = {}) {
    const move = this.moveOf(dtype, layout, pad);
    this.driver.fetch(move, [pad]);
    return move.tensors.map(({ source, columns, heads, dim }) => {
      const bytes = Buffer.alloc(columns * heads * dim * (dtype === 'f32' ? 4 : 2));
      this.driver.download(rawBytes([{ block: source, offset: 0, bytes: bytes.length }], bytes));
      return bytes;
    });
  }

  private moveOf(dtype, layout, pad = 0) {
    const columns = this.count + pad;
    const tensors = this.planes.map(({ heads, dim }) => {
      const source = blockAt(this.rig.allocate(4 * columns * heads * dim), 0);
      return { source, offset: 0, dtype, layout, rows: 1, columns, heads, dim };
    });
    return { planes: this.planes, tensors, rows: [{ row: 0, column: pad, extents: this.extents }] };
  }

  private rangesOf(plane) {
    return this.extents.map(({ page: { block, shape }, start, end }) => ({
      block,
      offset: shape.offsetOf(plane, 0),
      bytes: (end - start) * this.planes[plane].tokenBytes,
    }));
  }
}
