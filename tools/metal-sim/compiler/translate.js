// Rewrites preprocessed MSL as C++, keeping every line where it was. There are two translations:
//
//   check  keeps the address spaces and attributes, for clang's type checker and for lint.js
//   run    has flat memory, and can be compiled for the host
//
// The check borrows SYCL's address spaces, which convert to the plain one as MSL's do when a struct
// is copied. lint.js refuses every other such conversion.

/** @typedef {'check' | 'run'} Mode */

const annotation = (/** @type {string[]} */ ...parts) =>
  `__attribute__((annotate(${parts.join(', ')})))`;

/** @type {Record<string, Record<Mode, string>>} */
const KEYWORDS = {
  kernel: { check: annotation('"kernel"'), run: '__attribute__((noinline))' },
  device: { check: '__attribute__((opencl_global_device))', run: '' },
  constant: { check: 'const __attribute__((opencl_global_host))', run: 'const' },
  threadgroup: { check: '__attribute__((opencl_local))', run: '' },
  thread: { check: annotation('"thread"'), run: '' },
  // A deduced pointer needs no address space either.
  auto: { check: `${annotation('"thread"')} auto`, run: 'auto' },
};

const STRING = /"[^"\n]*"/.source;
const ATTRIBUTES = /\[\[([^[\]]*)\]\]/g;
const TYPE = /(?:unsigned\s+)?[\w:]+(?:\s*<[^;(){}]*>)?/.source;
const DECLARATOR = /(\w+)((?:\s*\[[^;[\]]*\])*)/g;

// After a method's parameters, `thread` says what holds without it too.
const METHOD_SPACE = /(?<=\)\s*(?:const\s+)?)thread(?=\s*(?:[{:;]|noexcept\b))/g;

const newlinesOf = (/** @type {string} */ text) => text.replace(/[^\n]/g, '');

/**
 * Follows each instantiation that has a host_name with a pointer to its kernel, for reflect.js.
 * @param {string} text
 */
function nameInstantiations(text) {
  let count = 0;
  return text.replace(/\btemplate\s*\[\[[^;]*;/g, (statement) => {
    const name = /host_name\s*\(([^)]*)\)/.exec(statement)?.[1];
    const bare = statement.replace(ATTRIBUTES, newlinesOf).replace(/\bkernel\b/, '');
    const kernel = /([\w:]+\s*<[^;()]*>)\s*(?:\([^;]*\))?\s*;$/.exec(bare)?.[1];
    if (!name || !kernel) return statement;
    const pointer = `metalsim_host_${count++} [[metalsim_host(${name})]]`;
    return `${bare} constexpr auto ${pointer} = &${kernel.replace(/\n/g, ' ')};`;
  });
}

/**
 * Turns each threadgroup variable into a reference to memory of the running threadgroup.
 * @param {string} text
 */
function placeThreadgroupVariables(text) {
  const declarators = `${DECLARATOR.source}(?:\\s*,\\s*${DECLARATOR.source})*`;
  const statement = `(?<!typedef\\s+)\\bthreadgroup\\s+(${TYPE})\\s+(${declarators})\\s*;`;
  let count = 0;
  return text.replace(new RegExp(statement, 'g'), (whole, type, list) => {
    const variables = [...list.matchAll(DECLARATOR)].map(([, name, bounds]) => {
      const alias = `metalsim_type_of_${name}`;
      return (
        `typedef threadgroup ${type} ${alias}${bounds}; ` +
        `${alias}& ${name} [[metalsim_variable(sizeof(${alias}))]] = ` +
        `*metalsim::threadgroupVariable<${alias}>(${count++});`
      );
    });
    return variables.join(' ').replace(/\n/g, ' ') + newlinesOf(whole);
  });
}

/**
 * Function constants, and the constants computed from them, become variables with a setter.
 * @param {string} text
 * @param {Mode} mode
 */
function declareFunctionConstants(text, mode) {
  /** @type {Map<string, string | undefined>} the index of each, or none if it is computed */
  const indices = new Map();
  const attribute = /\[\[\s*function_constant\s*\(([^;]*)\)\s*\]\]/.source;
  const declaration =
    `(?:\\b(?:static|const)\\s+)*\\bconstant\\s+(?:const\\s+)?(${TYPE})\\s+(\\w+)\\s*` +
    `(?:${attribute}|=([^;]*))\\s*;`;

  const declared = text.replace(new RegExp(declaration, 'g'), (whole, type, name, index, value) => {
    const words = value?.match(/\w+/g) ?? [];
    if (!index && !words.some((/** @type {string} */ word) => indices.has(word))) return whole;
    indices.set(name, index);
    if (mode === 'check') {
      return index ? `extern ${whole}` : whole.replace('=', '[[metalsim_computed]] =');
    }
    const result = value ?? `metalsim::functionConstantAs<${type}>(${index})`;
    const setter = `static void metalsim_set_${name}() { ${name} = ${result}; }`;
    return `static ${type} ${name}; ${setter}`.replace(/\n/g, ' ') + newlinesOf(whole);
  });

  return declared.replace(/\bis_function_constant_defined\s*\(\s*(\w+)\s*\)/g, (whole, name) =>
    indices.get(name) ? `(metalsim::functionConstant(${indices.get(name)}) >= 0)` : whole,
  );
}

/**
 * @param {string} list what stands between [[ and ]]
 * @param {Mode} mode
 */
function translateAttributes(list, mode) {
  const attributes = [...list.matchAll(/([\w:]+)\s*(?:\(((?:[^()]|\([^()]*\))*)\))?/g)];
  const translated = attributes.map(([, name, operand]) => {
    if (name === 'kernel') return KEYWORDS.kernel[mode];
    if (mode === 'run') return '';
    if (operand === undefined) return annotation(`"${name}"`);
    if (/^\s*"/.test(operand)) return annotation(`"${name}=" ${operand}`);
    // On an argument the operand is a function constant, which has no value yet.
    if (name === 'function_constant' && attributes.length > 1) {
      return annotation(`"condition=${operand.trim()}"`);
    }
    return annotation(`"${name}"`, `long(${operand})`);
  });
  return translated.join(' ').replace(/\n/g, ' ') + newlinesOf(list);
}

/**
 * @param {string} preprocessed
 * @param {Mode} mode
 */
function translate(preprocessed, mode) {
  const text = declareFunctionConstants(
    placeThreadgroupVariables(nameInstantiations(preprocessed.replace(METHOD_SPACE, ''))),
    mode,
  );
  const tokens = `${STRING}|${ATTRIBUTES.source}|\\b(${Object.keys(KEYWORDS).join('|')})\\b`;
  return text.replace(new RegExp(tokens, 'g'), (whole, attributes, keyword) => {
    if (keyword) return KEYWORDS[keyword][mode];
    return attributes === undefined ? whole : translateAttributes(attributes, mode);
  });
}

module.exports = { translate };
