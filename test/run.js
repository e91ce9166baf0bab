// `npm test` and `npm run test:slow`: sets up, builds the simulator where it is needed, and runs jest.
// Usage: node test/run.js quick|slow [JEST ARGUMENT...]

const { run, runScript, tool } = require('../scripts/run');
const { setUp } = require('../scripts/setup');
const { buildSimulator, canBuildSimulator } = require('../tools/metal-sim/build');

const NO_SIMULATOR = 'the simulator needs clang 19 or later';

/** Soaks, fuzzing, large files and stores, killed processes, and the tests of our own tools. */
const SLOW = [
  '**/test/hardening/{fuzz,process,scale}.test.ts',
  '**/test/files/crashes.test.ts',
  '**/test/prefix/{interleaving,soak}.test.ts',
  '**/test/stores/{quota,redis-clients}.test.ts',
  '**/test/{cli/llama,llama/sharing}.test.ts',
  '**/test/api/*.test.ts',
  '**/test/metal-sim/*.test.ts',
];

/** The central property test is in both. In the slow one it gets more cases, and other ones. */
const SUITES = {
  quick: { files: ['**/*.test.ts', ...SLOW.map((pattern) => `!${pattern}`)], runs: '1' },
  slow: { files: [...SLOW, '**/test/property/*.test.ts'], runs: '4' },
};

/** @returns {Promise<string>} what is tested */
async function prepareBackends() {
  const onMac = process.platform === 'darwin';
  const hasMetal = onMac ? process.arch === 'arm64' : canBuildSimulator();
  const chosen = process.env.METAL_KV_TEST_BACKENDS;
  process.env.METAL_KV_TEST_BACKENDS ||= hasMetal ? 'cpu,metal' : 'cpu';
  const backends = process.env.METAL_KV_TEST_BACKENDS.split(',');

  if (!backends.includes('metal')) {
    const reason = onMac ? 'this is not Apple Silicon' : NO_SIMULATOR;
    return `Testing the CPU. Metal is NOT tested: ${chosen ? 'it was left out' : reason}.`;
  }
  if (!onMac) {
    if (!hasMetal) throw new Error(`METAL_KV_TEST_BACKENDS asks for Metal, but ${NO_SIMULATOR}`);
    console.log('Building the Metal simulator...');
    await buildSimulator();
  }
  const metal = onMac ? 'Metal' : 'Metal on the simulator';
  return `Testing ${backends.includes('cpu') ? 'the CPU and ' : ''}${metal}.`;
}

runScript(async () => {
  const [suite, ...args] = process.argv.slice(2);
  const { files, runs } = SUITES[suite];
  process.env.METAL_KV_RUNS ||= runs;
  setUp();
  console.log(await prepareBackends());
  run(tool('jest'), [...args, '--testMatch', ...files]);
});
