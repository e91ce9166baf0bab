import { FLOAT_TYPES } from '../../device/dtype';
import { convertFile, type Format, FORMATS, parseTokens } from '../../formats/convert';
import { cannot } from '../../util/io/errors';
import { withInputFile } from '../../util/io/file';
import { type Command, EXIT, type Invocation, UsageError } from '../command';
import { formatBytes, formatCount, formatJson } from '../format';
import { withProgress } from '../progress';
import { print } from '../terminal';

/** Room for several million tokens. */
const MAX_TOKENS_BYTES = 64 * 2 ** 20;

/** The options that only one format of output has. */
const ONLY_FOR: Record<string, Format> = {
  like: 'llama',
  'mlx-model': 'mlx',
  'mlx-lm': 'mlx',
  chunked: 'mlx',
};

const TITLES: Record<Format, string> = {
  llama: 'a llama.cpp state',
  mlx: 'an mlx-lm prompt cache',
  'metal-kv': 'a metal-kv cache',
};

export const command: Command = {
  description: `\
Converts a llama.cpp sequence state, an mlx-lm prompt cache or a file of saveCache
into any of those. A llama.cpp state on either side needs --model. The tokens of a
state travel in the metadata of the other two.`,
  operands: ['INPUT'],
  options: {
    output: { short: 'o', value: 'OUTPUT', required: true, help: 'The file to create or replace' },
    to: { value: 'FORMAT', required: true, help: 'llama, mlx or metal-kv' },
    model: { value: 'GGUF', help: "The model's file. Only its header is read" },
    like: { value: 'STATE', help: 'A state of the target, whose layout to follow' },
    tokens: { value: 'FILE', help: "A JSON list of token ids (default: the input's)" },
    dtype: { value: 'TYPE', help: "f32, f16 or bf16, to turn a state's values into" },
    unrotated: { help: 'A quantized state before version 4 has no rotation' },
    'mlx-model': { value: 'NAME', help: 'The model that mlx_lm.generate loads for the cache' },
    'mlx-lm': { value: 'VERSION', help: 'The mlx-lm that reads it: 0.31 or 0.32 (default)' },
    chunked: { help: 'Write layers with a window as ChunkedKVCache' },
    json: { help: 'Print the result as JSON' },
  },
  interruptible: true,

  async run({ operands: [input], options, signal }) {
    const output = String(options.output);
    const to = choice(options, 'to', FORMATS) as Format;
    for (const [name, format] of Object.entries(ONLY_FOR)) {
      if (options[name] && format !== to) throw new UsageError(`--${name} needs --to ${format}`);
    }
    const {
      model,
      like,
      tokens,
      'mlx-model': mlxModel,
    } = options as Partial<Record<string, string>>;
    if (to === 'llama' && !model) throw new UsageError('--to llama needs --model GGUF');
    const settings = {
      ...{ to, model, like, signal },
      dtype: choice(options, 'dtype', FLOAT_TYPES),
      rotated: !options.unrotated,
      mlxLm: choice(options, 'mlx-lm', ['0.31', '0.32']),
      chunked: Boolean(options.chunked),
      // mlx_lm.generate insists on both.
      metadata: { ...(mlxModel && { model: mlxModel, tokenizer_config: '{}' }) },
      tokens: tokens === undefined ? undefined : await readTokens(tokens),
    };
    const result = await withProgress('Converting', (onProgress) =>
      convertFile(input, output, { ...settings, onProgress }),
    );

    const total = result.rowOffsets.reduce((sum, length) => sum + length, 0);
    const held = `${formatCount(total, 'token')} in ${formatCount(result.layers, 'layer')}`;
    const summary = `Wrote ${output}: ${TITLES[to]} of ${held}, ${formatBytes(result.byteLength)}.`;
    print(options.json ? formatJson(result) : summary);
    return EXIT.ok;
  },
};

function choice<const T extends string>(
  options: Invocation['options'],
  name: string,
  choices: readonly T[],
): T | undefined {
  const text = options[name];
  if (text === undefined || choices.includes(text as T)) return text as T | undefined;
  throw new UsageError(`Expected one of ${choices.join(', ')} for --${name}, received '${text}'`);
}

function readTokens(path: string): Promise<number[]> {
  return withInputFile(path, async (file) => {
    if (file.size > MAX_TOKENS_BYTES)
      throw cannot('read', path, 'it is too large for a list of tokens');
    const json = Buffer.alloc(file.size);
    await file.readInto(json, 0);
    return parseTokens(`the tokens in '${path}'`, json.toString());
  });
}
