// Joins shaders/ into the one source string that Metal compiles at run time, which cannot include
// files. Usage: node scripts/embed-shaders.js OUT/shader-source.h
// It prints OUT, for the include path.

const { mkdirSync, readdirSync, readFileSync, writeFileSync } = require('node:fs');
const { dirname, join } = require('node:path');

/**
 * Every .metal file in name order, with each header inlined where it is first included.
 * @param {string} folder
 * @returns {string}
 */
function shaderSource(folder = join(__dirname, '..', 'shaders')) {
  const seen = new Set();

  /** @type {(file: string) => string} */
  const inline = (file) => {
    if (seen.has(file)) return '';
    seen.add(file);
    const lines = readFileSync(join(folder, file), 'utf8')
      .split(/\r?\n/)
      .map((line, index) => {
        const header = /^#include "(.+)"/.exec(line)?.[1];
        if (header) return `${inline(header)}\n#line ${index + 2} "${file}"`;
        return line === '#pragma once' ? '' : line;
      });
    return [`#line 1 "${file}"`, ...lines].join('\n');
  };

  const kernels = readdirSync(folder).filter((file) => file.endsWith('.metal'));
  return kernels.sort().map(inline).join('\n');
}

/**
 * Writes a header that defines `metalkv::kShaderSource`.
 * @param {string} path
 * @param {string} source
 */
function writeShaderHeader(path, source = shaderSource()) {
  mkdirSync(dirname(path), { recursive: true });
  writeFileSync(
    path,
    `#pragma once\nnamespace metalkv {\ninline constexpr char kShaderSource[] = R"MSL(${source})MSL";\n}\n`,
  );
}

module.exports = { shaderSource, writeShaderHeader };

if (require.main === module) {
  writeShaderHeader(process.argv[2]);
  console.log(dirname(process.argv[2]));
}
