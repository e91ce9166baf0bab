// The adapter under the classes that users call, and what it relies on them to do.

import assert from 'node:assert/strict';
import { mock } from 'node:test';
import { assertAsIfCold, peer, rigTest, tokensOf } from './rig';

const systemPrompt = 'You are a careful assistant. Answer in few words, and never guess. '.repeat(
  3,
);
const BRIEF = { maxTokens: 12 };

async function chatOn(contextSequence) {
  const { ChatMLChatWrapper, LlamaChatSession } = await peer;
  // Working the wrapper out from the model's template would take longer than most tests.
  const chatWrapper = new ChatMLChatWrapper();
  return new LlamaChatSession({ contextSequence, systemPrompt, chatWrapper });
}

/** How many tokens `work` evaluates. */
async function costOf(sequence, work: () => Promise<unknown>): Promise<number> {
  const before = sequence.tokenMeter.getState();
  await work();
  const { usedInputTokens, usedOutputTokens } = sequence.tokenMeter.diff(before);
  return usedInputTokens + usedOutputTokens;
}

async function generate(sequence, prompt: number[], count: number): Promise<number[]> {
  const answer = [];
  for await (const token of sequence.evaluate(prompt)) if (answer.push(token) === count) break;
  return answer;
}

/** Records the calls of a plain sequence's methods, with the tokens that each was given. */
function spyOn(sequence) {
  const calls = [];
  const evaluations = ['evaluateWithMetadata', 'evaluateWithoutGeneratingNewTokens'];
  for (const name of ['adaptStateToTokens', 'controlledEvaluate', ...evaluations]) {
    const own = sequence[name].bind(sequence);
    sequence[name] = (tokens, ...rest) => {
      calls.push([name, [...tokens], ...(name === 'adaptStateToTokens' ? rest : [])]);
      const result = own(tokens, ...rest);
      const end = result.return?.bind(result);
      if (end) result.return = () => (calls.push(['return']), end());
      return result;
    };
  }
  return calls;
}

rigTest('the engine adapts, evaluates what is left, and ends the generation', async (rig) => {
  const { LlamaCompletion } = await peer;
  const context = await rig.context('llama');
  const users = [
    async (sequence) => (await chatOn(sequence)).prompt('Hello', { maxTokens: 1 }),
    (contextSequence) =>
      new LlamaCompletion({ contextSequence }).generateCompletion(systemPrompt, { maxTokens: 1 }),
  ];
  for (const use of users) {
    const sequence = context.getSequence();
    await use(sequence);
    const prompt = sequence.contextTokens;
    await sequence.eraseContextTokenRanges([{ start: 50, end: prompt.length }]);
    const calls = spyOn(sequence);
    await use(sequence);
    assert.deepEqual(calls, [
      ['adaptStateToTokens', prompt.slice(0, -1), false],
      ['evaluateWithMetadata', prompt.slice(50)],
      ['return'],
    ]);
  }
});

for (const name of ['llama', 'deepseek2', 'gemma3', 'lfm2']) {
  rigTest(`${name}: chats share a system prompt, and resume after a restart`, async (rig) => {
    const context = await rig.context(name);
    await rig.restart();
    let history;
    for (const question of ['Who?', 'Name a city.', 'Is it far?']) {
      await using sequence = await rig.cached(context);
      const chat = await chatOn(sequence);
      const cost = await costOf(sequence, () => chat.prompt(question, BRIEF));
      if (question === 'Is it far?') assert.ok(cost < 50, `${cost} tokens`);
      history = chat.getChatHistory();
    }

    await rig.restart();
    const [resumed, plain] = [
      await chatOn(await rig.cached(context)),
      await chatOn(context.getSequence()),
    ];
    await plain.prompt('Is it far?', BRIEF);
    assert.deepEqual(plain.getChatHistory(), history);
    const held = plain.sequence.nextTokenIndex;
    resumed.setChatHistory(history);
    assert.equal(await resumed.prompt('Why?', BRIEF), await plain.prompt('Why?', BRIEF));
    assert.deepEqual(rig.restores.at(-1), [held, 'cache']);
  });

  rigTest(`${name}: a completion that is asked again evaluates one token`, async (rig) => {
    const { LlamaCompletion } = await peer;
    const context = await rig.context(name);
    const complete = (contextSequence) =>
      new LlamaCompletion({ contextSequence }).generateCompletion(systemPrompt, { maxTokens: 1 });
    const first = await complete(await rig.cached(context));
    const again = await rig.cached(context);
    const cost = await costOf(again, async () => assert.equal(await complete(again), first));
    assert.equal(cost, 1);
  });

  rigTest(`${name}: an aborted answer is stored, and its chat goes on`, async (rig) => {
    const context = await rig.context(name);
    const chats = [await chatOn(await rig.cached(context)), await chatOn(context.getSequence())];
    for (const chat of chats) {
      const controller = new AbortController();
      const options = { signal: controller.signal, onTextChunk: () => controller.abort() };
      await assert.rejects(chat.prompt('Hello', options), { name: 'AbortError' });
    }
    await rig.prefixes.flush();
    const tokens = chats[0].sequence.contextTokens;
    const other = await rig.cached(context);
    await chats[0].sequence.clearHistory();
    await other.adaptStateToTokens(tokens, false);
    assert.deepEqual(other.contextTokens, tokens);
    assert.equal(await chats[0].prompt('Hello', BRIEF), await chats[1].prompt('Hello', BRIEF));
  });

  rigTest(`${name}: drafts of a token predictor are not stored`, async (rig) => {
    const context = await rig.context(name);
    const prompt = tokensOf(100, 0);
    const answer = await generate(context.getSequence(), prompt, 20);
    // It predicts the next token right, so that the last step leaves a draft behind.
    const tokenPredictor = new (class extends (await peer).TokenPredictor {
      reset() {}
      pushTokens() {}
      predictTokens = () => [answer[Math.max(0, sequence.nextTokenIndex + 1 - prompt.length)]];
    })();
    const sequence = await rig.cached(context, {}, { tokenPredictor });
    await sequence.adaptStateToTokens(prompt.slice(0, -1), false);
    assert.deepEqual(await generate(sequence, prompt, 7), answer.slice(0, 7));
    assert.equal(sequence.tokenPredictions.unused, 1);
    await rig.prefixes.flush();

    const whole = [...prompt, ...answer];
    const { reused, logits } = await rig.askOnce(context, whole);
    assert.equal(reused, sequence.needsCheckpoints ? 99 : 106);
    await assertAsIfCold(context, whole, logits);
  });
}

for (const name of ['llama', 'gemma3', 'lfm2']) {
  rigTest(`${name}: wrong drafts are taken back as in a plain sequence`, async (rig) => {
    const { TokenPredictor } = await peer;
    class Wrong extends TokenPredictor {
      reset() {}
      pushTokens() {}
      predictTokens = () => [0, 0];
    }
    const context = await rig.context(name);
    const prompt = tokensOf(100, 0);
    const sequence = await rig.cached(context, {}, { tokenPredictor: new Wrong() });
    const answer = await generate(sequence, prompt, 8);
    assert.deepEqual(answer, await generate(context.getSequence(), prompt, 8));
    assert.notEqual(sequence.tokenPredictions.refuted, 0);
    const { reused, logits } = await rig.askOnce(context, [...prompt, ...answer]);
    assert.equal(reused, 107);
    await assertAsIfCold(context, [...prompt, ...answer], logits);
  });
}

rigTest('a preloaded prompt is a checkpoint', async (rig) => {
  const context = await rig.context('lfm2');
  const preloaded = await rig.cached(context);
  await (await chatOn(preloaded)).preloadPrompt('');
  await (await chatOn(await rig.cached(context))).prompt('Hello', BRIEF);
  assert.deepEqual(rig.restores.at(-1), [preloaded.nextTokenIndex, 'cache']);
});

rigTest('nothing is saved until the answer has been given', async (rig) => {
  const sequence = await rig.cached(await rig.context('llama'));
  const saves = mock.method(sequence, 'saveStateToFile').mock;
  await (await chatOn(sequence)).prompt('Hello', { maxTokens: 40 });
  assert.equal(saves.callCount(), 0);
  await rig.prefixes.flush();
  await sequence.dispose();
  assert.equal(saves.callCount(), 1);
  assert.equal(rig.prefixes.stats().entries, 1);
});

rigTest('a chat that outgrows its context gives the same answers', async (rig) => {
  const context = await rig.context('llama');
  const chats = [await chatOn(await rig.cached(context)), await chatOn(context.getSequence())];
  for (let turn = 0; turn < 6; turn++) {
    const question = `Question ${turn}. ${'And so on. '.repeat(5)}`;
    assert.equal(await chats[0].prompt(question, BRIEF), await chats[1].prompt(question, BRIEF));
  }
  assert.deepEqual(chats[0].sequence.contextTokens, chats[1].sequence.contextTokens);
});
