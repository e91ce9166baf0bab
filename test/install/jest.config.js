// `npm run test:install`: the package as its users get it. It needs the npm registry.

/** @type {import('jest').Config} */
module.exports = {
  ...require('../../jest.config'),
  rootDir: '../..',
  roots: ['<rootDir>/test/install'],
  testPathIgnorePatterns: [],
  verbose: true,
  testTimeout: 1_200_000,
};
