import { stat } from 'node:fs/promises';
import { totalmem } from 'node:os';
import { join } from 'node:path';
import { openDevice } from '../../device/device';
import { MAX_POSITION } from '../../device/dtype';
import { hasCode } from '../../util/errors';
import { cannot, withIoErrors } from '../../util/io/errors';
import { withInputFile } from '../../util/io/file';
import { type Command, EXIT } from '../command';
import { formatBytes, formatJson } from '../format';
import { planFor } from '../plan/plan';
import { formatPlan } from '../plan/table';
import { print } from '../terminal';
import { countOption, sizeOption } from '../values';

/** Far more than any config, so that naming the weights by mistake does not read them. */
const MAX_CONFIG_BYTES = 16 * 2 ** 20;

async function readConfig(given: string): Promise<Uint8Array> {
  const stats = await withIoErrors('read', given, () => stat(given));
  const path = stats.isDirectory() ? join(given, 'config.json') : given;
  return withInputFile(path, async (file) => {
    if (file.size > MAX_CONFIG_BYTES) {
      throw cannot('read', path, `${formatBytes(file.size)} is too large for a config.json`);
    }
    const bytes = new Uint8Array(file.size);
    await file.readInto(bytes, 0);
    return bytes;
  });
}

function defaultMemory(): [bytes: number, source: string] {
  try {
    using device = openDevice();
    return [device.memory().limitBytes, ` (the ${device.backend} backend's default limit)`];
  } catch (error) {
    if (!hasCode(error, 'ERR_UNSUPPORTED')) throw error;
    return [Math.floor(totalmem() / 2), " (half of this machine's)"];
  }
}

export const command: Command = {
  description: `\
Prints the cache's memory per token and the context that fits, for each dtype.
CONFIG is a model's Hugging Face config.json, or the folder that holds it.
The figures count stored tokens. They leave out the model's weights, the unused
part of each page, and the device's own buffers.`,
  operands: ['CONFIG'],
  options: {
    memory: { value: 'SIZE', help: "The cache's memory (default: this machine's default limit)" },
    batch: { value: 'N', help: 'The sequences that share it (default: 1)' },
    context: { value: 'N', help: "Show the memory for N tokens each (default: the model's most)" },
    json: { help: 'Print JSON' },
  },

  async run({ operands: [path], options }) {
    const memory = sizeOption(options, 'memory');
    const batch = countOption(options, 'batch', MAX_POSITION) ?? 1;
    const contextTokens = countOption(options, 'context', MAX_POSITION);
    const config = await readConfig(path);
    const [memoryBytes, source] = memory === undefined ? defaultMemory() : [memory, ''];
    const plan = planFor(config, { memoryBytes, batch, contextTokens });
    print(options.json ? formatJson(plan) : formatPlan(plan, source));
    return EXIT.ok;
  },
};
