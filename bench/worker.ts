// Runs the suite that is named on the command line, and sends what it finds to main.ts.

import type { Row, Suite } from './harness';

export type Message = { title: string; setting: string } | { row: Row };

function send(message: Message): Promise<unknown> {
  return new Promise((sent) => process.send?.(message, sent));
}

async function runSuite(name: string): Promise<void> {
  const { suite } = (await import(`./${name}.ts`)) as { suite: Suite };
  await send({ title: suite.title, setting: suite.setting });
  for await (const row of await suite.run()) await send({ row });
}

runSuite(process.argv[2]).then(
  () => process.exit(0),
  (error: unknown) => {
    console.error(error);
    process.exit(1);
  },
);
