// transformers.js, which attends by itself. metal-kv keeps its prompts between requests.

import {
  AutoModelForCausalLM,
  AutoTokenizer,
  StoppingCriteria,
  Tensor,
} from '@huggingface/transformers';
import type { PrefixCache } from 'metal-kv';
import { type ReuseOptions, withPrefixCache } from 'metal-kv/transformers';
import pLimit from 'p-limit';

import type { Settings } from '../settings.ts';
import type { Engine, Job } from './engine.ts';

/** Shows each new token to a function, which says whether to go on. */
class TokenWatcher extends StoppingCriteria {
  constructor(private readonly see: (token: number) => boolean) {
    super();
  }

  override _call([tokens]: number[][]): boolean[] {
    return [!this.see(Number(tokens.at(-1)))];
  }
}

/** Something that may name the tokens at which transformers.js ends an answer. */
type Ends = { eos_token_id?: number | number[] | null } | null | undefined;

export async function openEngine(settings: Settings, prefixes: PrefixCache): Promise<Engine> {
  const { model: name, revision, weights, kv, threads } = settings;
  const tokenizer = await AutoTokenizer.from_pretrained(name, { revision });
  const plain = await AutoModelForCausalLM.from_pretrained(name, {
    revision,
    dtype: weights,
    session_options: threads ? { intraOpNumThreads: threads } : {},
  });
  const model = withPrefixCache(plain, prefixes, { dtype: kv });
  const contextLength = model.config.max_position_embeddings ?? tokenizer.model_max_length;
  const config = model.config as Ends & { text_config?: Ends };
  const sources: Ends[] = [model.generation_config, config, config.text_config, tokenizer];
  const ends = sources.flatMap((source) => source?.eos_token_id ?? []);

  async function generate(job: Job): Promise<void> {
    const { prompt, temperature, salt, signal } = job;
    for (let choice = 0; choice < job.choices && !signal?.aborted; choice++) {
      const reuse: ReuseOptions = { salt, onRestore: choice === 0 ? job.onStart : undefined };
      const watcher = new TokenWatcher((token) => job.onToken(choice, token) && !signal?.aborted);
      await model.generate({
        inputs: new Tensor('int64', BigInt64Array.from(prompt, BigInt), [1, prompt.length]),
        max_new_tokens: contextLength - prompt.length,
        do_sample: temperature > 0,
        temperature,
        top_k: 0, // Its default of 50 is not what a client asks for.
        stopping_criteria: [watcher],
        prefix_cache: reuse,
      });
    }
  }

  // One job at a time, so that each can reuse all that came before it.
  const inTurn = pLimit(1);
  return {
    contextLength,
    prompt: (messages) =>
      tokenizer.apply_chat_template(messages, {
        add_generation_prompt: true,
        return_dict: false,
        return_tensor: false,
      }) as number[],
    decode: (tokens) =>
      tokenizer.decode(tokens, { skip_special_tokens: true, clean_up_tokenization_spaces: false }),
    endsAnswer: (token) => ends.includes(token),
    run: (job) => inTurn(generate, job),
    [Symbol.asyncDispose]: async () => void (await plain.dispose()),
  };
}
