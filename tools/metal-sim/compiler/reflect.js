// Writes the C++ that registers a shader: an entry point and a description for each kernel.

const { inputOf, isKernel, parametersOf } = require('./lint');

/** @typedef {import('./ast').Node} Node */
/** @typedef {import('./ast').Declarations} Declarations */
/** @typedef {{ name: string, pointer: string, node: Node }} Kernel */

/**
 * @param {Declarations} shader
 * @returns {Kernel[]} those that the host can ask for by name
 */
function kernelsOf(shader) {
  const plain = shader.functions
    .filter((node) => isKernel(node) && node.parent?.kind === 'NamespaceDecl')
    .filter((node) => node.children.some(({ kind }) => kind === 'CompoundStmt'))
    .map((node) => ({
      name: node.attributes.get('host_name') ?? (node.scope + node.name).slice(2),
      pointer: `&${node.scope}${node.name}`,
      node,
    }));
  const instantiated = shader.globals.flatMap((pointer) => {
    const name = pointer.attributes.get('metalsim_host');
    const [node] = pointer.descendants().flatMap((each) => {
      const target = shader.target(each);
      return target && isKernel(target) ? target : [];
    });
    return name && node ? { name, pointer: pointer.scope + pointer.name, node } : [];
  });
  return [...plain, ...instantiated];
}

/**
 * A List in C++, and the array that it needs.
 * @param {string} type
 * @param {string} name
 * @param {string[]} items
 */
function list(type, name, items) {
  if (items.length === 0) return { array: '', value: '{}' };
  const array = `const ${type} ${name}[] = {\n  ${items.join(',\n  ')}};`;
  return { array, value: `{${name}, ${items.length}}` };
}

/**
 * How one parameter gets its value, and for those that the host binds, its Argument.
 * @param {Node} parameter
 * @param {string} type
 * @param {Declarations} shader
 */
function describeParameter(parameter, type, shader) {
  const [input, index] = inputOf(parameter) ?? [];
  if (input !== 'buffer' && input !== 'threadgroup') {
    return { value: `builtin<${type}>(thread.${input})` };
  }
  const bufferSpace = parameter.type.includes('__global_host') ? 'Constant' : 'Device';
  const space = input === 'buffer' ? bufferSpace : 'Threadgroup';
  const switchName = parameter.attributes.get('condition');
  const condition = shader.globals.find(({ name }) => name === switchName);
  const conditionIndex = condition?.attributes.get('function_constant');
  if (switchName && !conditionIndex) {
    throw new Error(
      `${parameter.place}: the simulator needs ${switchName} to be a function constant`,
    );
  }
  return {
    value: `Bound<${type}>::from(thread.${input}[${index}])`,
    argument: `{"${parameter.name}", Space::${space}, ${index}, Bound<${type}>::kElement, ${conditionIndex ?? -1}}`,
    condition,
  };
}

/**
 * @param {Kernel} kernel
 * @param {number} id
 * @param {Declarations} shader
 * @param {string} preprocessed
 */
function describeKernel({ name, pointer, node }, id, shader, preprocessed) {
  const parameters = parametersOf(node).map((parameter, i) =>
    describeParameter(parameter, `Parameter<${i}, decltype(+${pointer})>`, shader),
  );
  const reached = shader.reachedFrom(node);
  const used = shader.globals.filter(
    (global) => reached.has(global) || parameters.some(({ condition }) => condition === global),
  );
  const setters = used
    .filter(
      ({ attributes }) =>
        attributes.has('function_constant') || attributes.has('metalsim_computed'),
    )
    .map((global) => `${global.scope}metalsim_set_${global.name}();`);
  const constants = list(
    'FunctionConstant',
    `constants${id}`,
    used.flatMap(({ name, type, attributes }) => {
      const index = attributes.get('function_constant');
      const test = new RegExp(`is_function_constant_defined\\s*\\(\\s*${name}\\b`);
      const scalar = type.replace(/const |__global_host /g, '');
      return index ? `{"${name}", ${index}, "${scalar}", ${test.test(preprocessed)}}` : [];
    }),
  );
  const bound = list(
    'Argument',
    `arguments${id}`,
    parameters.flatMap(({ argument }) => argument ?? []),
  );
  const threadgroupBytes = node
    .descendants()
    .filter(({ kind }) => kind === 'VarDecl')
    .map(({ attributes }) => Number(attributes.get('metalsim_variable') ?? 0))
    .reduce((sum, bytes) => sum + Math.ceil(bytes / 16) * 16, 0);
  const usesMatrices = [node, ...reached].some((user) =>
    user.descendants().some(({ text }) => /'simdgroup_(load|store|multiply\w*)'/.test(text)),
  );
  const maxThreads = node.attributes.get('max_total_threads_per_threadgroup') ?? 1024;

  return {
    code: [
      `void specialize${id}() { ${setters.join(' ')} }`,
      `void metalsim_entry${id}(const Invocation& thread) {`,
      `  (${pointer})(${parameters.map(({ value }) => value).join(',\n    ')});`,
      '}',
      bound.array,
      constants.array,
    ].join('\n'),
    item: `{"${name}", specialize${id}, metalsim_entry${id}, ${bound.value}, ${constants.value}, ${threadgroupBytes}, ${maxThreads}, ${usesMatrices}}`,
  };
}

/**
 * @param {Declarations} shader
 * @param {string} source as the host will pass it to Metal
 * @param {string} preprocessed
 */
function reflect(shader, source, preprocessed) {
  const kernels = kernelsOf(shader);
  const twin = kernels.find(({ name }, i) => kernels.findIndex((other) => other.name === name) < i);
  if (twin) throw new Error(`${twin.node.place}: two kernels are named ${twin.name}`);

  const described = kernels.map((kernel, id) => describeKernel(kernel, id, shader, preprocessed));
  const table = list(
    'Kernel',
    'kernels',
    described.map(({ item }) => item),
  );
  return [
    'namespace metalsim { namespace {',
    ...described.map(({ code }) => code),
    table.array,
    `const Shader shader = {R"MSL(${source})MSL", ${table.value}};`,
    'const bool registered = registerShader(&shader);',
    '} }',
  ].join('\n');
}

module.exports = { reflect };
