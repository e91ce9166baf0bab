import { encodeFileOrRefuse } from '../../formats/llama/files';
import { type Command, EXIT } from '../command';
import { formatBytes, formatJson, formatPercent } from '../format';
import { CELL_EXT_OPTION, cellExtBytesOf, parentIdOf } from '../llama-options';
import { withProgress } from '../progress';
import { print, printError } from '../terminal';
import { sizeOption } from '../values';

export const command: Command = {
  description: `\
Stores the llama.cpp state CHILD as a delta against the state PARENT, usually its
prefix. Neither is changed. Keep PARENT: 'unshare' needs its exact bytes.
If the two have too little in common, nothing is written and the exit code is 3.`,
  operands: ['PARENT', 'CHILD'],
  options: {
    output: { short: 'o', value: 'DELTA', required: true, help: 'The file to create or replace' },
    'min-saved': { value: 'SIZE', help: 'The least saving worth a delta (default: 0)' },
    'parent-id': { value: 'ID', help: 'A 64-bit id to record for PARENT (default: 0)' },
    ...CELL_EXT_OPTION,
    json: { help: 'Print the sizes as JSON' },
  },
  interruptible: true,

  async run({ operands: [parentPath, child], options, signal }) {
    const output = String(options.output);
    const parent = { id: parentIdOf(options), path: parentPath };
    const minSavedBytes = sizeOption(options, 'min-saved') ?? 0;
    const settings = { minSavedBytes, cellExtBytes: cellExtBytesOf(options), signal };
    const result = await withProgress('Sharing', (onProgress) =>
      encodeFileOrRefuse(child, parent, output, { ...settings, onProgress }),
    );
    if ('reason' in result) {
      printError(`metal-kv: No delta was written, because ${result.reason}`);
      return result.isBadInput ? EXIT.failed : EXIT.nothingToDo;
    }

    const { stateBytes, deltaBytes } = result;
    const saved = stateBytes - deltaBytes;
    const summary =
      `Wrote ${output}: ${formatBytes(deltaBytes)} in place of ${formatBytes(stateBytes)}, ` +
      `which saves ${formatBytes(saved)} (${formatPercent(saved / stateBytes)}).\n` +
      `Keep ${parentPath}: the delta cannot be restored without it.`;
    print(options.json ? formatJson(result) : summary);
    return EXIT.ok;
  },
};
