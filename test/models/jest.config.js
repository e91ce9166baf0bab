// `npm run test:models`: the example decoder on a real model, which is downloaded once.

/** @type {import('jest').Config} */
module.exports = {
  ...require('../../jest.config'),
  rootDir: '../..',
  roots: ['<rootDir>/test/models'],
  testPathIgnorePatterns: [],
  // The sandbox makes a global slow to look up, and the decoder's loops are full of these.
  sandboxInjectedGlobals: ['Math', 'Float32Array'],
  testTimeout: 1_200_000,
};
