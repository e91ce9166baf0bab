import { homedir } from 'node:os';
import { join } from 'node:path';
import { parseArgs } from 'node:util';

const MiB = 2 ** 20;

const OPTIONS = {
  model: { type: 'string', default: 'HuggingFaceTB/SmolLM2-135M-Instruct' },
  revision: { type: 'string', default: 'main' },
  weights: { type: 'string', default: 'fp32' },
  kv: { type: 'string' },
  port: { type: 'string', default: '8080' },
  store: { type: 'string', default: join(homedir(), '.cache', 'metal-kv', 'server') },
  'memory-mib': { type: 'string', default: '1024' },
  'disk-mib': { type: 'string', default: '4096' },
  'body-mib': { type: 'string', default: '1' },
  help: { type: 'boolean' },
} as const;

const WEIGHTS = ['fp32', 'fp16', 'q8', 'q4', 'q4f16'] as const;
const STORAGE = ['f32', 'f16', 'bf16', 'q8', 'q4'] as const;

export const USAGE = `Usage: npm start -- [options]

  --model NAME      an ONNX chat model on the hub, or its folder (${OPTIONS.model.default})
  --revision NAME   its branch or commit; stored prefixes belong to one (${OPTIONS.revision.default})
  --weights TYPE    ${WEIGHTS.join(', ')} (${OPTIONS.weights.default})
  --kv TYPE         how prefixes are stored: ${STORAGE.join(', ')} (as the model gives them)
  --port NUMBER     on 127.0.0.1; 0 takes a free one (${OPTIONS.port.default})
  --store FOLDER    where prefixes outlive the process (~/.cache/metal-kv/server)
  --memory-mib N    the most prefixes to keep in memory (${OPTIONS['memory-mib'].default})
  --disk-mib N      the most to keep in the store (${OPTIONS['disk-mib'].default})
  --body-mib N      the largest request (${OPTIONS['body-mib'].default})`;

/** The command line, or nothing if it asks for help. */
export function parseSettings(args: string[]) {
  const { values } = parseArgs({ args, options: OPTIONS });
  if (values.help) return undefined;
  return {
    model: values.model,
    revision: values.revision,
    weights: oneOf('weights', values.weights, WEIGHTS),
    kv: values.kv === undefined ? undefined : oneOf('kv', values.kv, STORAGE),
    port: whole('port', values.port),
    store: values.store,
    memoryBytes: whole('memory-mib', values['memory-mib']) * MiB,
    diskBytes: whole('disk-mib', values['disk-mib']) * MiB,
    bodyBytes: whole('body-mib', values['body-mib']) * MiB,
  };
}

function oneOf<Choice extends string>(name: string, text: string, choices: readonly Choice[]) {
  if (choices.includes(text as Choice)) return text as Choice;
  throw new Error(`Expected one of ${choices.join(', ')} for --${name}, received '${text}'`);
}

function whole(name: string, text: string): number {
  if (/^\d+$/.test(text)) return Number(text);
  throw new Error(`Expected a whole number for --${name}, received '${text}'`);
}
