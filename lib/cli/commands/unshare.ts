import { decodeDeltaFile } from '../../formats/llama/files';
import { type Command, EXIT } from '../command';
import { formatBytes, formatJson } from '../format';
import { parentIdOf } from '../llama-options';
import { withProgress } from '../progress';
import { print } from '../terminal';

export const command: Command = {
  description: `\
Restores, byte for byte, the llama.cpp state that 'share' made DELTA from.
Nothing is written unless DELTA is undamaged and PARENT is the very same state.`,
  operands: ['PARENT', 'DELTA'],
  options: {
    output: { short: 'o', value: 'STATE', required: true, help: 'The file to create or replace' },
    'parent-id': { value: 'ID', help: 'Fail unless DELTA records this id for PARENT' },
    json: { help: 'Print the sizes as JSON' },
  },
  interruptible: true,

  async run({ operands: [parentPath, delta], options, signal }) {
    const output = String(options.output);
    const parent = { id: parentIdOf(options), path: parentPath };
    const sizes = await withProgress('Restoring', (onProgress) =>
      decodeDeltaFile(delta, parent, output, { signal, onProgress }),
    );
    const summary =
      `Wrote ${output}: ${formatBytes(sizes.stateBytes)}, ` +
      `with ${formatBytes(sizes.sharedBytes)} of keys and values from ${parentPath}.`;
    print(options.json ? formatJson(sizes) : summary);
    return EXIT.ok;
  },
};
