import { homedir } from 'node:os';
import { join } from 'node:path';
import { parseArgs } from 'node:util';

const MiB = 2 ** 20;

const OPTIONS = {
  engine: { type: 'string', default: 'transformers' },
  model: { type: 'string', default: 'HuggingFaceTB/SmolLM2-135M-Instruct' },
  revision: { type: 'string', default: 'main' },
  weights: { type: 'string', default: 'fp32' },
  kv: { type: 'string' },
  port: { type: 'string', default: '8080' },
  store: { type: 'string', default: join(homedir(), '.cache', 'metal-kv', 'server') },
  'memory-mib': { type: 'string', default: '1024' },
  'disk-mib': { type: 'string', default: '4096' },
  'body-mib': { type: 'string', default: '1' },
  'device-mib': { type: 'string' },
  threads: { type: 'string' },
  'step-tokens': { type: 'string', default: '256' },
  'draft-tokens': { type: 'string', default: '4' },
  sequences: { type: 'string', default: '4' },
  'context-tokens': { type: 'string' },
  help: { type: 'boolean' },
} as const;

const ENGINES = ['llama', 'paged', 'transformers'] as const;
const WEIGHTS = ['fp32', 'fp16', 'q8', 'q4', 'q4f16'] as const;
const STORAGE = ['f32', 'f16', 'bf16', 'q8', 'q4'] as const;

/** The options that some engines would have to ignore, and the engines that take them. */
const ONLY_FOR: Record<string, string[] | undefined> = {
  'step-tokens': ['paged'],
  'draft-tokens': ['paged'],
  weights: ['transformers'],
  revision: ['paged', 'transformers'],
  kv: ['paged', 'transformers'],
  sequences: ['llama'],
  'context-tokens': ['llama', 'paged'],
};

export const USAGE = `Usage: npm run serve -- [options]

  --engine NAME     ${ENGINES.join(', ')} (${OPTIONS.engine.default})
  --model NAME      a chat model on the hub, or its folder (${OPTIONS.model.default})
  --revision NAME   its branch or commit; stored prefixes belong to one (${OPTIONS.revision.default})
  --kv TYPE         how keys and values are stored: ${STORAGE.join(', ')} (the model's own type)
  --port NUMBER     on 127.0.0.1; 0 takes a free one (${OPTIONS.port.default})
  --store FOLDER    where prefixes outlive the process (~/.cache/metal-kv/server)
  --memory-mib N    the most prefixes to keep in memory (${OPTIONS['memory-mib'].default})
  --disk-mib N      the most to keep in the store (${OPTIONS['disk-mib'].default})
  --device-mib N    the most memory for all of metal-kv (half of the machine's)
  --body-mib N      the largest request (${OPTIONS['body-mib'].default})
  --threads N       the most cores to keep busy (as the engine sees fit)

With --engine paged, which takes a model in safetensors:
  --step-tokens N   the most tokens in a forward pass (${OPTIONS['step-tokens'].default})
  --draft-tokens N  the most tokens to guess ahead in an answer; 0 for none (${OPTIONS['draft-tokens'].default})
  --context-tokens N  the most tokens of a chat to hold; a longer one forgets its middle (the model's)

With --engine llama, whose --model is a GGUF file:
  --sequences N       the most requests to answer at once (${OPTIONS.sequences.default})
  --context-tokens N  the most tokens in each (4096)

With --engine transformers, which takes a model in ONNX:
  --weights TYPE    ${WEIGHTS.join(', ')} (${OPTIONS.weights.default})`;

export type Settings = NonNullable<ReturnType<typeof parseSettings>>;

/** The command line, or nothing if it asks for help. */
export function parseSettings(args: string[]) {
  const { values, tokens } = parseArgs({ args, options: OPTIONS, tokens: true });
  if (values.help) return undefined;
  const engine = oneOf('engine', values.engine, ENGINES);
  for (const token of tokens) {
    if (token.kind === 'option' && ONLY_FOR[token.name]?.includes(engine) === false) {
      throw new Error(`--${token.name} does not apply to --engine ${engine}`);
    }
  }
  if (engine === 'llama' && values.model === OPTIONS.model.default) {
    throw new Error('--engine llama needs the path of a GGUF file as its --model');
  }
  const { kv, threads, 'device-mib': deviceMiB, 'context-tokens': context } = values;
  return {
    engine,
    model: values.model,
    revision: values.revision,
    weights: oneOf('weights', values.weights, WEIGHTS),
    kv: kv === undefined ? undefined : oneOf('kv', kv, STORAGE),
    port: whole('port', values.port),
    store: values.store,
    memoryBytes: whole('memory-mib', values['memory-mib']) * MiB,
    diskBytes: whole('disk-mib', values['disk-mib']) * MiB,
    deviceBytes: deviceMiB === undefined ? undefined : whole('device-mib', deviceMiB, 1) * MiB,
    bodyBytes: whole('body-mib', values['body-mib']) * MiB,
    threads: threads === undefined ? undefined : whole('threads', threads, 1),
    stepTokens: whole('step-tokens', values['step-tokens'], 1),
    draftTokens: whole('draft-tokens', values['draft-tokens']),
    sequences: whole('sequences', values.sequences, 1),
    contextTokens: context === undefined ? undefined : whole('context-tokens', context, 1),
  };
}

function oneOf<Choice extends string>(name: string, text: string, choices: readonly Choice[]) {
  if (choices.includes(text as Choice)) return text as Choice;
  throw new Error(`Expected one of ${choices.join(', ')} for --${name}, received '${text}'`);
}

function whole(name: string, text: string, least = 0): number {
  if (/^\d+$/.test(text) && Number(text) >= least) return Number(text);
  throw new Error(`Expected a whole number from ${least} for --${name}, received '${text}'`);
}
