// `npm test`: sets up, builds the simulator where it is needed, and passes its arguments to jest.

const { run, runScript, tool } = require('../scripts/run');
const { setUp } = require('../scripts/setup');
const { buildSimulator, canBuildSimulator } = require('../tools/metal-sim/build');

const NO_SIMULATOR = 'the simulator needs clang 19 or later';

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
  setUp();
  console.log(await prepareBackends());
  run(tool('jest'), process.argv.slice(2));
});
