/** @type {import('jest').Config} */
module.exports = {
  roots: ['<rootDir>/test'],
  testMatch: ['**/*.test.ts'],
  // These need a download, a peer or a packed tarball, and have commands of their own.
  testPathIgnorePatterns: [
    '/node_modules/',
    '/test/(examples|install|models|node-llama-cpp|server)/',
  ],
  transform: { '\\.ts$': ['ts-jest', { diagnostics: false }] },
  moduleNameMapper: {
    '^metal-kv$': '<rootDir>/lib/index.ts',
    '^metal-kv/([\\w-]+)$': '<rootDir>/lib/$1.ts',
  },
  testTimeout: 120_000,
};
