// Makes a shader's LLVM IR count its own arithmetic, into the Work of control/work.h.

/** @typedef {import('./debug-info').DebugInfo} DebugInfo */

const MARK = '@metalsim.wide';
const WIDE =
  /= (?:add|sub|mul|[us]div|[us]rem|shl|[al]shr|and|or|xor|icmp)(?: [a-z]+)* (?:i64|<(\d) x i64>) /;
const CHECKED_WIDE = /= call .*@llvm\.s(?:add|sub|mul)\.with\.overflow\.i64/;
const WIDENED = /^\s*(%\S+) = (?:[sz]ext |sub (?:nsw )?i64 0, )/;
const OFFSET = /= getelementptr .*, i64 (%[\w.]+)/;
const MULTIPLY =
  /= (?:fmul|(?:tail )?call(?=.*@llvm\.fm(?:a|uladd)\.))(?: [a-z]+)*? (?:float|half|<(\d+) x \w+>) /;

/**
 * Marks each 64-bit operation that the shader's own text has. This comes before optimizing, which
 * on a 64-bit host widens loop counters and offsets that a GPU would leave at 32 bits.
 * @param {string} ir
 * @param {DebugInfo} debugInfo
 */
function markWideOperations(ir, debugInfo) {
  /** Values that are 64 bits wide only to be added to a pointer, or to be negated for that. */
  const widened = new Set();

  const countIn = (/** @type {string} */ line) => {
    if (line.startsWith('define ')) widened.clear();
    if (!line.includes('i64')) return 0;
    const value = WIDENED.exec(line)?.[1];
    if (value) widened.add(value);
    const wide = value || line.includes('!nosanitize') ? null : WIDE.exec(line);
    // The operators of vectors are the library's, but only a shader uses them on 64 bits.
    if (wide?.[1]) return Number(wide[1]);
    const offset = OFFSET.exec(line)?.[1];
    const isWide = wide || CHECKED_WIDE.test(line) || (offset && !widened.has(offset));
    return isWide && debugInfo.placeOf(line) ? 1 : 0;
  };

  const lines = ir.split('\n').map((line) => {
    const count = countIn(line);
    return count > 0 ? `  call void ${MARK}(i64 ${count})\n${line}` : line;
  });
  // It touches no memory of the shader's, so loads and stores are optimized as they were.
  const attributes = 'nounwind willreturn nosync memory(inaccessiblemem: readwrite)';
  return [...lines, `declare void ${MARK}(i64) ${attributes}`].join('\n');
}

/**
 * Counts the marks, and the multiplications of floats that optimizing has left.
 * @param {string} ir
 */
function countArithmetic(ir) {
  let serial = 0;
  const add = (/** @type {number} */ field, /** @type {string | number} */ amount) => {
    const [before, after] = [serial++, serial++].map((number) => `%metalsim.count${number}`);
    const counter = `ptr getelementptr (i64, ptr @metalsim_work, i64 ${field})`;
    return [
      `  ${before} = load i64, ${counter}`,
      `  ${after} = add i64 ${before}, ${amount}`,
      `  store i64 ${after}, ${counter}`,
    ].join('\n');
  };

  // One addition for each basic block, just before it ends.
  let multiplies = 0;
  const lines = ir.split('\n').map((line) => {
    const marked = line.includes(`call void ${MARK}(`) && /\(i64 ([^)]+)\)/.exec(line)?.[1];
    if (marked) return add(1, marked);
    const multiply = MULTIPLY.exec(line);
    if (multiply) multiplies += Number(multiply[1] ?? 1);
    if (multiplies === 0 || !/^ {2}(br|switch|ret|unreachable)\b/.test(line)) return line;
    const counting = add(0, multiplies);
    multiplies = 0;
    return `${counting}\n${line}`;
  });
  return [...lines, '@metalsim_work = external global [2 x i64]'].join('\n');
}

module.exports = { countArithmetic, markWideOperations };
