import { openDevice } from '../../device/device';
import { MAX_POSITION } from '../../device/dtype';
import { hasCode } from '../../util/errors';
import { usableMemory } from '../../util/machine';
import { type Command, EXIT } from '../command';
import { formatJson } from '../format';
import { planFor } from '../plan/plan';
import { readConfig } from '../plan/source';
import { formatPlan } from '../plan/table';
import { print } from '../terminal';
import { countOption, sizeOption } from '../values';

function defaultMemory(): [bytes: number, source: string] {
  try {
    using device = openDevice();
    return [device.memory().limitBytes, ` (the ${device.backend} backend's default limit)`];
  } catch (error) {
    if (!hasCode(error, 'ERR_UNSUPPORTED')) throw error;
    return [Math.floor(usableMemory() / 2), " (half of this machine's)"];
  }
}

export const command: Command = {
  description: `\
Prints the cache's memory per token and the context that fits, for each dtype.
CONFIG is a model's Hugging Face config.json or its GGUF, a folder that holds
one, the model's folder in the Hugging Face cache, or - for standard input.
The figures count stored tokens. They leave out the model's weights, the unused
part of each page, and the device's own buffers.`,
  operands: ['CONFIG'],
  options: {
    memory: { value: 'SIZE', help: "The cache's memory (default: this machine's default limit)" },
    batch: { value: 'N', help: 'The sequences that share it (default: 1)' },
    context: { value: 'N', help: "Show the memory for N tokens each (default: the model's most)" },
    'exact-tokens': { value: 'N', help: 'Keep the last N tokens of q8 and q4 unquantized too' },
    rotate: { help: 'Rotate heads before they are quantized, which takes no memory' },
    json: { help: 'Print JSON' },
  },

  async run({ operands: [path], options }) {
    const memory = sizeOption(options, 'memory');
    const batch = countOption(options, 'batch', MAX_POSITION) ?? 1;
    const contextTokens = countOption(options, 'context', MAX_POSITION);
    const exactTokens = countOption(options, 'exact-tokens', MAX_POSITION);
    const { config, dtype } = await readConfig(path);
    const [memoryBytes, source] = memory === undefined ? defaultMemory() : [memory, ''];
    const plan = planFor(
      config,
      { memoryBytes, batch, contextTokens },
      { dtype, exactTokens, rotate: Boolean(options.rotate) },
    );
    print(options.json ? formatJson(plan) : formatPlan(plan, source));
    return EXIT.ok;
  },
};
