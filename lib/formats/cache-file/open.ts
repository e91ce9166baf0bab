// A cache file as contents that can be read in any order, with no device.

import { countPositions } from '../../memory/page';
import type { PlaneRange } from '../../sequence/transfer';
import type { InputFile } from '../../util/io/file';
import { type Contents, heldBy, partsOf, type StoredLayer, storedLayersOf } from '../contents';
import { readHeader } from '../safetensors';
import { checkingHeader, fileSource, type Source } from '../source';
import { Layout } from './layout';
import { type FileManifest, layersOf } from './manifest';
import { verifyCacheFile } from './verify';

/** Verifies every checksum first. The caller keeps the file open while it reads the contents. */
export async function openCacheFile(
  file: InputFile,
  signal?: AbortSignal,
): Promise<{ contents: Contents; metadata: Record<string, string>; manifest: FileManifest }> {
  const whole = fileSource(file);
  const stoppable: Source = {
    ...whole,
    async read(target) {
      signal?.throwIfAborted();
      return whole.read(target);
    },
  };
  const header = await readHeader(whole);
  const manifest = await verifyCacheFile(stoppable, header);
  const layers = checkingHeader(whole, () => layersOf(manifest));
  const leaves = storedLayersOf(layers);
  const layout = new Layout(leaves);
  checkingHeader(whole, () => layout.checkTensors(header));
  const rowStarts = leaves.map(rowStartsOf);

  function offsetOf(range: PlaneRange): number {
    const { spec, fills } = leaves[range.layer];
    const before = countPositions(heldBy(spec, { ...fills[range.row], length: range.start }));
    // The header's checksum is the first tensor.
    const { offset } = header.tensors[1 + layout.indexOf(range)];
    return offset + (rowStarts[range.layer][range.row] + before) * range.tokenBytes;
  }

  async function read(ranges: readonly PlaneRange[], target: Uint8Array): Promise<void> {
    for (const [range, part] of partsOf(ranges, target)) await file.readInto(part, offsetOf(range));
  }

  return {
    contents: { layers, models: manifest.models, read },
    metadata: manifest.metadata,
    manifest,
  };
}

/** How many tokens lie before each row's, in each of the layer's tensors. */
function rowStartsOf({ spec, fills }: StoredLayer): number[] {
  const starts = [0];
  for (const [row, fill] of fills.entries()) {
    starts.push(starts[row] + countPositions(heldBy(spec, fill)));
  }
  return starts;
}
