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
  // In jest's sandbox every use of a global is a slow call, which would be most of a reference's time.
  sandboxInjectedGlobals: [
    ...['Math', 'Number', 'Infinity', 'Array', 'Object', 'Map', 'Set', 'Symbol', 'DataView'],
    ...['Float32Array', 'Float64Array', 'Int32Array', 'Uint8Array', 'Uint16Array', 'Uint32Array'],
  ],
  // By default jest leaves one core idle, which on a small machine is half of them.
  maxWorkers: '100%',
  testTimeout: 120_000,
};
