// Puts a call to gpu/memory.cc before each access to memory in a shader's LLVM IR.
//
// This is done after inlining and before vectorizing, so an access has the width and the alignment
// that the shader's own types give it.

/** @typedef {import('./debug-info').DebugInfo} DebugInfo */

const POINTER = /(%[\w.]+|@.*|getelementptr .*|null|poison|undef|inttoptr .*)/.source;
const LOAD = new RegExp(
  `= load (?:atomic )?(?:volatile )?(.+?), ptr ${POINTER}(?: \\w+)?, align (\\d+)`,
);
const STORE = new RegExp(
  `^\\s*store (?:atomic )?(?:volatile )?(<[^>]*>|\\S+) .*, ptr ${POINTER}(?: \\w+)?, align (\\d+)`,
);
const UPDATE = /= atomicrmw (?:volatile )?\w+ ptr (%[\w.]+), (\w+) /;
const BLOCK = /call void @llvm\.mem(cpy|move|set)\.\S+?\((.*), i64 (\S+), i1 \w+\)/;
const UNDEFINED = /call void @__ubsan_handle_(\w+?)_minimal/;

/** @type {Record<string, string>} */
const UNDEFINED_BEHAVIOUR = {
  out_of_bounds: 'an array index is out of bounds',
  shift_out_of_bounds: 'a shift is negative or as wide as its type',
  divrem_overflow: 'an integer is divided by zero',
  float_cast_overflow: 'a float does not fit the integer that it is converted to',
  missing_return: 'a function ends without a value',
};

/**
 * @param {string} line one instruction
 * @returns {{ hook: string, pointer: string, bytes: string, alignment: string }[]}
 */
function accessesOf(line) {
  const sizeOf = (/** @type {string} */ type) =>
    `ptrtoint (ptr getelementptr (${type}, ptr null, i32 1) to i64)`;

  const plain = LOAD.exec(line) ?? STORE.exec(line);
  if (plain) {
    const [, type, pointer, alignment] = plain;
    const [, kind, atomic] = /(load|store)( atomic)?/.exec(line) ?? [];
    return [{ hook: atomic ? `atomic_${kind}` : kind, pointer, bytes: sizeOf(type), alignment }];
  }
  const update = UPDATE.exec(line);
  if (update) {
    const access = { pointer: update[1], bytes: sizeOf(update[2]), alignment: '4' };
    return ['atomic_load', 'atomic_store'].map((hook) => ({ hook, ...access }));
  }
  const block = BLOCK.exec(line);
  if (block) {
    const operands = block[2].split(/, (?=ptr [^@]|i8 )/).filter((text) => text.startsWith('ptr'));
    const accesses = operands.map((operand, i) => ({
      hook: i === 0 ? 'store' : 'load',
      pointer: /^[^,@]* (%[\w.]+)(,|$)/.exec(operand)?.[1] ?? '@',
      bytes: block[3],
      alignment: /align (\d+)/.exec(operand)?.[1] ?? '1',
    }));
    return accesses.reverse();
  }
  if (/^\s*(store |%\S+ = (load|atomicrmw|cmpxchg) )/.test(line)) {
    throw new Error(`The simulator cannot read this instruction: ${line}`);
  }
  return [];
}

/**
 * @param {string} ir
 * @param {DebugInfo} debugInfo
 */
function instrument(ir, debugInfo) {
  /** @type {string[]} */
  const globals = [];
  /** @type {Map<string, string>} */
  const strings = new Map();
  /** Values that point into the thread's stack or at a program-scope constant. */
  const local = new Set();
  let isEntry = false;
  let place = { file: '?', line: 0 };

  const string = (/** @type {string} */ text) => {
    if (!strings.has(text)) {
      const name = `@metalsim.text${strings.size}`;
      globals.push(
        `${name} = private constant [${Buffer.byteLength(text) + 1} x i8] c"${text}\\00"`,
      );
      strings.set(text, name);
    }
    return strings.get(text);
  };

  // A Site of gpu/memory.h. An instruction that the optimizer moved takes the line before it.
  const site = (/** @type {string} */ line, alignment = '1') => {
    place = debugInfo.placeOf(line) ?? place;
    const file = string(place.file);
    const name = `@metalsim.site${globals.length}`;
    const fields = `ptr ${file}, i32 ${place.line}, i32 ${alignment}, i32 0`;
    globals.push(`${name} = private global { ptr, i32, i32, i32 } { ${fields} }`);
    return name;
  };

  const lines = ir.split('\n').map((line) => {
    if (line.startsWith('define ')) {
      local.clear();
      isEntry = line.includes('metalsim_entry');
    }
    if (isEntry || !line.startsWith('  ')) return line;

    const derived = /^\s*(%\S+) = (?:alloca |getelementptr .*?, ptr (%[\w.]+|@))/.exec(line);
    if (derived && (!derived[2] || derived[2] === '@' || local.has(derived[2])))
      local.add(derived[1]);

    const fault = UNDEFINED.exec(line)?.[1];
    if (fault) {
      const what = string(UNDEFINED_BEHAVIOUR[fault] ?? 'a signed integer overflows');
      return `  call void @metalsim_undefined(ptr ${what}, ptr ${site(line)})`;
    }
    const calls = accessesOf(line)
      .filter(({ pointer }) => !pointer.includes('@') && !local.has(pointer))
      .map(
        ({ hook, pointer, bytes, alignment }) =>
          `  call void @metalsim_${hook}(ptr ${pointer}, i64 ${bytes}, ptr ${site(line, alignment)})`,
      );
    return [...calls, line].join('\n');
  });

  const hooks = ['load', 'store', 'atomic_load', 'atomic_store'];
  return [
    ...lines,
    ...globals,
    ...hooks.map((hook) => `declare void @metalsim_${hook}(ptr, i64, ptr)`),
    'declare void @metalsim_undefined(ptr, ptr)',
  ].join('\n');
}

module.exports = { instrument };
