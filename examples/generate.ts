// `npm run generate`: a real model that answers prompts through metal-kv.

import { parseArgs } from 'node:util';

import { openDevice, PrefixCache, type StorageType } from 'metal-kv';

import { DEFAULT_MODEL, findModel } from './server/decoder/hub.ts';
import { Model } from './server/decoder/model.ts';
import { ChatTokenizer, type Message } from './server/decoder/tokenizer.ts';
import { Scheduler } from './server/scheduler.ts';

interface Reply {
  prompt: number[];
  /** How many of the prompt's tokens came from the prefix cache. */
  reused: number;
  /** What the model has added, with the token that stopped it, if one did. */
  tokens: number[];
  finished: boolean;
}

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
    maxTokens: Number(values['max-tokens']),
    storage: { dtype, valueDtype },
  };
}

/** A model may write anything, also the characters that steer a terminal. */
function printable(text: string): string {
  const escape = (found: string) => `\\u${found.charCodeAt(0).toString(16).padStart(4, '0')}`;
  return text.replace(/(?![\n\t])[\p{Cc}\p{Bidi_Control}]/gu, escape);
}

/** Prints replies one after another: the first unfinished one as it grows, while the rest wait. */
function streamer(chat: ChatTokenizer, questions: string[], replies: Reply[]): () => void {
  let current = 0;
  let printed = 0;
  return () => {
    for (; current < replies.length; current++, printed = 0) {
      const { tokens, finished } = replies[current];
      const whole = printable(`\n> ${questions[current]}\n${chat.decode(tokens)}`);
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
  const { help, name, turns, maxTokens, storage } = readArguments();
  if (help) return console.log(USAGE);

  using device = openDevice();
  const folder = await findModel(name);
  const model = await Model.load(folder);
  const chat = new ChatTokenizer(folder);
  using prefixes = new PrefixCache(device, { maxBytes: 2 ** 30, namespace: name });
  using scheduler = new Scheduler(model, prefixes, { storage });
  console.error(`${name}, with attention on ${device.name}`);

  const conversations = turns[0].map((): Message[] => []);
  for (const questions of turns) {
    questions.forEach((content, i) => conversations[i].push({ role: 'user', content }));
    const replies = conversations.map((messages): Reply => ({
      prompt: chat.prompt(messages),
      reused: 0,
      tokens: [],
      finished: false,
    }));
    const print = streamer(chat, questions, replies);
    const answer = async (reply: Reply) => {
      await scheduler.run({
        prompt: reply.prompt,
        choices: 1,
        temperature: 0,
        onStart: (reused) => (reply.reused = reused),
        onToken(_, token) {
          reply.tokens.push(token);
          print();
          return !model.stopTokens.has(token) && reply.tokens.length < maxTokens;
        },
      });
      reply.finished = true;
      print();
    };
    const start = performance.now();
    await Promise.all(replies.map(answer));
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
