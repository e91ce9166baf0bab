// Compiles the addon into build/cmake/Release/metal_kv.node with cmake-js.

const { availableParallelism } = require('node:os');
const { run, runScript, tool } = require('./run');
const { installDependencies } = require('./setup');

runScript(() => {
  installDependencies();
  // In its default folder, cmake-js would answer a failure by deleting all of build/.
  const options = ['--out', 'build/cmake', '--parallel', String(availableParallelism())];
  run(tool('cmake-js'), ['build', ...options, '--log-level', 'warn']);
});
