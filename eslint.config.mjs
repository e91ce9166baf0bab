import js from '@eslint/js';
import { defineConfig } from 'eslint/config';
import { createNodeResolver, importX } from 'eslint-plugin-import-x';
import globals from 'globals';
import ts from 'typescript-eslint';

/** The folders of lib/, from the top. Each may import only from itself and from those below it. */
const LEVELS = 'cli adapters prefix formats caches models sequence device memory util'.split(' ');

const UPWARD_IMPORTS = LEVELS.map((folder, level) => ({
  target: `lib/${folder}`,
  from: ['lib/*.ts', ...LEVELS.slice(0, level).map((above) => `lib/${above}/**`)],
  message: 'See the order of the folders in docs/architecture.md.',
}));

/** What changes a row or a layer. Other folders go through `Stack` and the functions of lib/sequence. */
const ROW_CHANGES = [
  'CallExpression[callee.property.name=/^(moveTo|planAssign|planAppend|planOverwrite|replaceRows)$/]',
  'AssignmentExpression[left.property.name=/^(activity|schedule|oldest|floor|extents)$/]',
];

export default defineConfig(
  { ignores: ['build', 'dist', 'coverage', '**/.venv'] },
  js.configs.recommended,
  ts.configs.recommended,
  { languageOptions: { globals: globals.node }, rules: { eqeqeq: 'error' } },
  {
    files: ['lib/**/*.ts'],
    extends: [ts.configs.recommendedTypeChecked],
    languageOptions: { parserOptions: { projectService: true } },
    plugins: { 'import-x': importX },
    settings: {
      'import-x/extensions': ['.ts'],
      'import-x/resolver-next': [createNodeResolver({ extensions: ['.ts'] })],
    },
    rules: {
      '@typescript-eslint/explicit-module-boundary-types': 'error',
      'no-console': 'error',
      'import-x/no-cycle': ['error', { includeTypes: true }],
      'import-x/order': ['error', { alphabetize: { order: 'asc' }, 'newlines-between': 'never' }],
      'import-x/no-restricted-paths': ['error', { zones: UPWARD_IMPORTS }],
    },
  },
  {
    files: ['lib/**/*.ts'],
    ignores: ['lib/sequence/**'],
    rules: {
      'no-restricted-syntax': [
        'error',
        ...ROW_CHANGES.map((selector) => ({
          selector,
          message: 'Only lib/sequence changes rows.',
        })),
      ],
    },
  },
  { files: ['**/*.js', '**/*.cjs'], rules: { '@typescript-eslint/no-require-imports': 'off' } },
  { files: ['test/**'], languageOptions: { globals: globals.jest } },
);
