// Compiles Metal Shading Language for the host, refusing what Metal's own compiler would.

const { join } = require('node:path');
const { HOST_FLAGS, runClang } = require('../building/toolchain');
const { Declarations, NAMESPACE, parseAst } = require('./ast');
const { countArithmetic, markWideOperations } = require('./count');
const { DebugInfo } = require('./debug-info');
const { instrument } = require('./instrument');
const { lint } = require('./lint');
const { reflect } = require('./reflect');
const { translate } = require('./translate');

const LIBRARY = join(__dirname, '..', 'msl');

const flags = (/** @type {string} */ text) => text.trim().split(/\s+/);

const COMMON = [
  ...flags('-x c++ -nostdinc -fdeclspec -fsigned-char -fno-exceptions -fno-rtti'),
  ...flags('-Wno-duplicate-decl-specifier -Wno-ignored-attributes -fno-color-diagnostics'),
  // In MSL, 1.0 is a float.
  ...flags('-Xclang -cl-single-precision-constant'),
  `-I${LIBRARY}`,
];
const PREPROCESS = flags(`
  -E -std=c++14 -undef -fuse-line-directives -D__METAL__ -D__METAL_VERSION__=240
`);
const CHECK = flags(`
  -std=c++14 -target spir64 -Xclang -fsycl-is-device -DMETALSIM_CHECK -fsyntax-only
  -Werror -Wvla -Wuninitialized -Wc99-designator -Wc++20-designator
  -Xclang -ast-dump -Xclang -ast-dump-filter=${NAMESPACE}
`);
// Uninitialized locals start as NaN or as a large integer. As in Metal, a * b + c may be fused.
const TO_IR = flags(`
  -std=c++17 -w -O1 -gline-tables-only -fdebug-compilation-dir=. -S -emit-llvm -fPIC
  -fvisibility=hidden -fconvergent-functions -fno-builtin -fno-math-errno -fno-strict-aliasing
  -ffp-contract=fast -Xclang -ffloat16-excess-precision=none -ftrivial-auto-var-init=pattern
  -fsanitize=array-bounds,shift-exponent,integer-divide-by-zero,signed-integer-overflow
  -fsanitize=float-cast-overflow,return -fsanitize-minimal-runtime -fno-sanitize-recover=all
  -fstrict-flex-arrays=3 -Xclang -disable-llvm-passes
`);
// Combining would narrow a vector's load to one component, and hide its alignment.
const OPTIMIZE = flags('-x ir -w -O1 -S -emit-llvm -fPIC -mllvm -disable-vector-combine');
const TO_OBJECT = flags('-x ir -c -O1 -fPIC -ffp-contract=fast -Xclang -disable-llvm-passes');

/**
 * Checks a shader against the rules of MSL.
 * @param {string} source
 * @returns {Promise<string>} C++ that runs it
 * @throws an Error with a line for each fault
 */
async function checkShader(source) {
  const named = `#line 1 "program_source"\n${source}`;
  const preprocessed = await runClang([...COMMON, ...PREPROCESS, '-'], named);
  if (!/^#line \d+ ".*metal_stdlib"/m.test(preprocessed)) {
    throw new Error('The shader does not include <metal_stdlib>');
  }
  const checked = `namespace ${NAMESPACE} {\n${translate(preprocessed, 'check')}\n}`;
  const dump = await runClang([...COMMON, ...CHECK, '-'], `#include <prelude.h>\n${checked}`);
  const shader = new Declarations(parseAst(dump));
  const faults = lint(shader, preprocessed);
  if (faults.length > 0) throw new Error(faults.join('\n'));
  return [
    '#include <prelude.h>',
    translate(preprocessed, 'run'),
    '#line 1 "entry points"',
    reflect(shader, source, preprocessed),
  ].join('\n');
}

/**
 * Writes an object file that registers the shader with the simulator when it is loaded.
 * @param {string} source
 * @param {string} output
 */
async function compileShader(source, output) {
  const program = await checkShader(source);
  const plain = await runClang([...COMMON, ...TO_IR, ...HOST_FLAGS, '-', '-o', '-'], program);
  const marked = markWideOperations(plain, new DebugInfo(plain, LIBRARY));
  const ir = await runClang([...OPTIMIZE, ...HOST_FLAGS, '-', '-o', '-'], marked);
  const checked = instrument(ir, new DebugInfo(ir, LIBRARY));
  await runClang([...TO_OBJECT, '-', '-o', output], countArithmetic(checked));
}

module.exports = { checkShader, compileShader };
