import type { Page } from '../memory/page';
import type { Image } from './image';

/**
 * An image with several holders, each of which would give it up if a request needed the memory.
 * Its pages count as evictable from the first holder to the last.
 */
export class SharedImage {
  /** Of its pages. One that several extents lie on is counted for each. */
  readonly bytes: number = 0;
  private holders = 1;

  /** Takes over the image. */
  constructor(readonly image: Image) {
    for (const page of image.pages()) {
      page.soften();
      this.bytes += page.shape.bytes;
    }
  }

  /** Adds a holder. */
  retain(): this {
    this.holders++;
    return this;
  }

  release(): void {
    if (--this.holders > 0 || this.image.context.driver.closed) return;
    for (const page of this.image.pages()) page.harden();
    this.image.release();
  }

  /** Its pages do not count as evictable until the result is called. The caller is a holder. */
  pin(): () => void {
    const pages = this.image.pages();
    for (const page of pages) page.harden();
    return () => pages.forEach((page) => page.soften());
  }

  /** `LayerImage.moveTail` for each layer. `onMove` is told of each reference that changes page. */
  moveTail(source: Image, position: number, onMove: (from: Page, to: Page) => void): void {
    this.image.layers.forEach((layer, i) =>
      layer.moveTail(source.layers[i], position, (from, to) => {
        from.harden();
        to.soften();
        onMove(from, to);
      }),
    );
  }
}
