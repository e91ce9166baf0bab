// Builds the engine in addon/: against the simulator, or else with the system's compiler.

import { execFile } from 'node:child_process';
import { readdirSync, readFileSync } from 'node:fs';
import { join } from 'node:path';
import { promisify } from 'node:util';
import { writeShaderHeader } from '../../scripts/embed-shaders';
import { buildAddon } from '../../tools/metal-sim/build';
import { make } from '../../tools/metal-sim/building/make';
import { nodeIncludes, ROOT } from '../../tools/metal-sim/building/toolchain';

const SOURCES = join(__dirname, 'addon');
const OUTPUT = join(ROOT, 'build', 'engine');
const onMac = process.platform === 'darwin';

export const INCLUDE = join(ROOT, 'include');

/** Runs `compiler`, which may begin with a launcher, where it finds metal_kv.h and Node's headers. */
export function compile(compiler, args) {
  const [command, ...first] = compiler.split(' ');
  const includes = [`-I${INCLUDE}`, ...nodeIncludes().flatMap((path) => ['-isystem', path])];
  return promisify(execFile)(command, [...first, '-Wall', '-Wextra', ...includes, ...args]);
}

/** The path of the engine for that backend. */
export function buildEngine(backend) {
  const sources = ['module.cc', backend === 'metal' ? 'metal.mm' : 'cpu.cc'].map((file) =>
    join(SOURCES, file),
  );
  const shader = readFileSync(join(SOURCES, 'engine.metal'), 'utf8');
  if (backend === 'metal' && !onMac) {
    return buildAddon({ name: 'engine', sources, shader, includes: ['include'] });
  }
  const args = [
    ...['-std=c++20', '-shared', '-fPIC', '-DNAPI_VERSION=8', '-DNAPI_CPP_EXCEPTIONS'],
    ...(onMac
      ? ['-undefined', 'dynamic_lookup', '-fobjc-arc', '-Wno-deprecated-declarations']
      : []),
    ...(backend === 'metal' ? ['-framework', 'Metal', '-framework', 'Foundation'] : []),
    ...[`-I${OUTPUT}`, ...sources],
  ];
  return make({
    output: join(OUTPUT, `${backend}.node`),
    recipe: args,
    inputs: [join(INCLUDE, 'metal_kv.h'), ...readdirSync(SOURCES).map((f) => join(SOURCES, f))],
    run(path) {
      writeShaderHeader(join(OUTPUT, 'shader-source.h'), shader);
      return compile(process.env.CXX || 'c++', [...args, '-o', path]);
    },
  });
}
