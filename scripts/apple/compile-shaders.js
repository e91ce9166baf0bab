// Compiles the shaders with Apple's own compiler, as the backend has Metal do at run time. Unlike
// that, this prints warnings. Needs a Mac with the Metal toolchain, so `test:apple` does not run it.

const { mkdirSync, writeFileSync } = require('node:fs');
const { join } = require('node:path');
const { shaderSource } = require('../embed-shaders');
const { run } = require('../run');
const { WORK } = require('./shared');

const source = join(WORK, 'shaders.metal');
mkdirSync(WORK, { recursive: true });
writeFileSync(source, shaderSource());
const flags = ['-std=macos-metal2.4', '-mmacosx-version-min=13.0', '-fno-fast-math', '-Wall'];
run('xcrun', ['-sdk', 'macosx', 'metal', ...flags, source, '-o', join(WORK, 'shaders.metallib')]);
