// `npm test`: sets up, builds the simulator where it is needed, and passes its arguments to jest.

const { run, setUp } = require('../scripts/setup');

async function main() {
  setUp();
  const { buildSimulator, canBuildSimulator } = require('./metal-sim/build');
  if (process.platform === 'darwin') {
    console.log(process.arch === 'arm64' ? 'Testing Metal and the CPU.' : 'Testing the CPU.');
  } else if (canBuildSimulator()) {
    await buildSimulator();
    console.log('Testing the CPU, and Metal on the simulator.');
  } else {
    console.log('Metal is NOT tested: the simulator needs clang 19 or later. Testing the CPU.');
    process.env.METAL_KV_TEST_BACKENDS ??= 'cpu';
  }
  run(process.execPath, [require.resolve('jest/bin/jest'), ...process.argv.slice(2)]);
}

main().catch((error) => {
  console.error(error.message);
  process.exit(1);
});
