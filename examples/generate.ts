// `npm run generate`: a real model that answers prompts through metal-kv.

import { parseArgs } from 'node:util';

import { openDevice, PrefixCache, type StorageType } from 'metal-kv';

import { generate, type Reply } from './decoder/batch';
import { Chat, type Message } from './decoder/chat';
import { DEFAULT_MODEL, findModel } from './decoder/hub';
import { Model } from './decoder/model';

const STORAGE_TYPES: StorageType[] = ['f32', 'f16', 'bf16', 'q8', 'q4'];

const USAGE = `Usage: npm run generate -- [options] [prompt...]

Several prompts run as one batch.

  --model NAME        a model on Hugging Face, or a folder (default ${DEFAULT_MODEL})
  --max-tokens N      the most tokens in a reply (default 64)
  --then TEXT         a further turn, which reuses those before it; may be repeated
  --dtype TYPE        how keys and values are stored: ${STORAGE_TYPES.join(', ')} (default: as the model)
  --value-dtype TYPE  how values are stored, if not as the keys
  --help              print this

METAL_KV_BACKEND chooses the backend. HF_ENDPOINT and HF_TOKEN apply to downloads.`;

function readArguments() {
  const { values, positionals } = parseArgs({
    allowPositionals: true,
    options: {
      model: { type: 'string', default: DEFAULT_MODEL },
      'max-tokens': { type: 'string', default: '64' },
      then: { type: 'string', multiple: true, default: [] },
      dtype: { type: 'string' },
      'value-dtype': { type: 'string' },
      help: { type: 'boolean' },
    },
  });
  if (!/^[1-9]\d*$/.test(values['max-tokens'])) {
    throw new Error(`--max-tokens takes a whole number from 1, not "${values['max-tokens']}"`);
  }
  const [dtype, valueDtype] = (['dtype', 'value-dtype'] as const).map((option) => {
    const type = STORAGE_TYPES.find((known) => known === values[option]);
    if (type === values[option]) return type;
    throw new Error(
      `--${option} takes one of ${STORAGE_TYPES.join(', ')}, not "${values[option]}"`,
    );
  });
  const prompts = positionals.length > 0 ? positionals : ['Why is the sky blue?'];
  if (prompts.includes('')) throw new Error('A prompt is empty');
  return {
    help: values.help,
    name: values.model,
    /** For each turn, what the user says in each conversation. */
    turns: [prompts, ...values.then.map((text) => prompts.map(() => text))],
    options: { maxTokens: Number(values['max-tokens']), storage: { dtype, valueDtype } },
  };
}

/** Prints replies one after another: the first unfinished one as it grows, while the rest wait. */
function streamer(chat: Chat, questions: string[]): (replies: readonly Reply[]) => void {
  let current = 0;
  let printed = 0;
  return (replies) => {
    for (; current < replies.length; current++, printed = 0) {
      const { tokens, finished } = replies[current];
      const whole = `\n> ${questions[current]}\n${chat.decode(tokens)}`;
      // A character can span tokens, and reads as U+FFFD until its last one comes.
      const text = finished ? `${whole}\n` : whole.replace(/\uFFFD+$/, '');
      process.stdout.write(text.slice(printed));
      printed = text.length;
      if (!finished) return;
    }
  };
}

function summary(replies: Reply[], milliseconds: number): string {
  const total = (count: (reply: Reply) => number) =>
    replies.reduce((sum, reply) => sum + count(reply), 0);
  const prompted = total(({ prompt }) => prompt.length);
  const reused = total((reply) => reply.reused);
  const generated = total(({ tokens }) => tokens.length);
  const seconds = (milliseconds / 1000).toFixed(1);
  return `${prompted} prompt tokens (${reused} reused) and ${generated} new ones in ${seconds} s`;
}

async function main(): Promise<void> {
  const { help, name, turns, options } = readArguments();
  if (help) return console.log(USAGE);

  using device = openDevice();
  const folder = await findModel(name);
  const model = new Model(folder);
  const chat = new Chat(folder);
  using prefixes = new PrefixCache(device, { maxBytes: 2 ** 30, namespace: name });
  console.error(`${name}, with attention on ${device.name}`);

  const conversations = turns[0].map((): Message[] => []);
  for (const questions of turns) {
    questions.forEach((content, i) => conversations[i].push({ role: 'user', content }));
    const prompts = conversations.map((messages) => chat.prompt(messages));
    const onStep = streamer(chat, questions);
    const start = performance.now();
    const replies = await generate(device, model, prompts, { ...options, prefixes, onStep });
    console.error(`\n[${summary(replies, performance.now() - start)}]`);
    replies.forEach(({ tokens }, i) => {
      conversations[i].push({ role: 'assistant', content: chat.decode(tokens) });
    });
  }
}

main().catch((error: Error) => {
  console.error(error.message);
  process.exitCode = 1;
});
