// `npm run test:install`. The checkout itself is not built: each test installs a copy.

const { run, runScript, tool } = require('../../scripts/run');
const { installDependencies } = require('../../scripts/setup');

runScript(() => {
  installDependencies();
  run(tool('jest'), ['--config', 'test/install/jest.config.js', ...process.argv.slice(2)]);
});
