import { stat } from 'node:fs/promises';
import { cannot, withIoErrors } from '../../util/io/errors';
import { withInputFile } from '../../util/io/file';
import { type Command, EXIT } from '../command';
import { formatJson, formatRows } from '../format';
import type { Inspector, Subject } from '../inspectors/inspector';
import { inspectLlama } from '../inspectors/llama';
import { inspectSafetensors } from '../inspectors/safetensors';
import { inspectStore } from '../inspectors/store';
import { CELL_EXT_OPTION } from '../llama-options';
import { print } from '../terminal';

/** Asked in turn. None may need the addon. `inspectLlama` claims every file, so it stays last. */
const INSPECTORS: Inspector[] = [inspectStore, inspectSafetensors, inspectLlama];

const START_BYTES = 64;

async function subjectAt(path: string): Promise<Subject> {
  const stats = await withIoErrors('read', path, () => stat(path));
  if (stats.isDirectory()) return { path, isDirectory: true, start: new Uint8Array() };
  return withInputFile(path, async (file) => {
    const start = new Uint8Array(Math.min(file.size, START_BYTES));
    await file.readInto(start, 0);
    return { path, isDirectory: false, start };
  });
}

export const command: Command = {
  description: `\
Describes a file of saveCache, an mlx-lm prompt cache, the directory of a DiskStore,
a llama.cpp sequence state or a delta of one. It verifies a file's checksums.
For anything else it says what is wrong, and the exit code is 1.`,
  operands: ['PATH'],
  options: { json: { help: 'Print JSON' }, ...CELL_EXT_OPTION },

  async run({ operands: [path], options }) {
    const subject = await subjectAt(path);
    for (const inspector of INSPECTORS) {
      const report = await inspector(subject, options);
      if (!report) continue;
      const { title, rows, data } = report;
      print(options.json ? formatJson(data) : `${path}: ${title}\n${formatRows(rows)}`);
      return EXIT.ok;
    }
    throw cannot('inspect', path, 'it is a directory with no entries of a DiskStore');
  },
};
