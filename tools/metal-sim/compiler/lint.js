// Refuses what C++ allows and the Metal Shading Language does not.

const { isInLibrary, isReserved } = require('./names');

/** @typedef {import('./ast').Node} Node */
/** @typedef {import('./ast').Declarations} Declarations */
/** @typedef {(node: Node, shader: Declarations) => string | false | undefined} Rule */

const ADDRESS_SPACE = /__global_device|__global_host|__local/;

/** Attributes with one to three components, and those with one. */
const POSITIONS = new Set([
  'thread_position_in_grid',
  'thread_position_in_threadgroup',
  'threadgroup_position_in_grid',
  'threads_per_grid',
  'threads_per_threadgroup',
  'threadgroups_per_grid',
]);
const SIMD_INDICES = [
  'thread_index_in_simdgroup',
  'simdgroup_index_in_threadgroup',
  'simdgroups_per_threadgroup',
  'threads_per_simdgroup',
];
const INPUTS = new Set([
  ...POSITIONS,
  ...SIMD_INDICES,
  'thread_index_in_threadgroup',
  'buffer',
  'threadgroup',
]);
/** The arguments of each group have one type. */
const SAME_TYPE = [
  ['thread_position_in_grid', 'threads_per_grid'],
  ['thread_position_in_threadgroup', 'threads_per_threadgroup'],
  SIMD_INDICES,
];
const OTHER_ATTRIBUTES =
  /^(kernel|thread|host_name|function_constant|condition|max_total_threads_per_threadgroup|metalsim_\w+)$/;

/** @type {Record<string, string>} */
const UNSUPPORTED = {
  LambdaExpr: 'lambdas',
  GotoStmt: 'goto',
  CXXNewExpr: 'new',
  CXXDeleteExpr: 'delete',
  GCCAsmStmt: 'asm',
  StmtExpr: 'statement expressions',
  public: 'derived classes',
  private: 'derived classes',
  protected: 'derived classes',
};

const isVariable = (/** @type {Node} */ node) => /^(Var|ParmVar|Field)Decl$/.test(node.kind);
const isKernel = (/** @type {Node | undefined} */ node) => Boolean(node?.attributes.has('kernel'));
const functionOf = (/** @type {Node} */ node) => node.ancestors().find((outer) => outer.isFunction);
const parametersOf = (/** @type {Node} */ node) =>
  node.children.filter(({ kind }) => kind === 'ParmVarDecl');
const inputOf = (/** @type {Node} */ parameter) =>
  [...parameter.attributes].find(([name]) => INPUTS.has(name));

/** Whether clang or translate.js wrote it. */
const isGenerated = (/** @type {Node} */ node) =>
  [node, ...node.ancestors()].some(
    (outer) => outer.kind.endsWith('Decl') && / implicit | metalsim_host_/.test(outer.text),
  );

/** Whether it comes from a template, whose own text is checked instead. */
const isInstantiated = (/** @type {Node} */ node) =>
  node.ancestors().some(({ children }) => children.some(({ kind }) => kind === 'TemplateArgument'));

/** @type {Rule} */
function language(node) {
  if (Object.hasOwn(UNSUPPORTED, node.kind)) return `MSL has no ${UNSUPPORTED[node.kind]}`;
  // A literal such as 1.0 becomes a float at once.
  if (/(Decl|Expr|IntegerLiteral)$/.test(node.kind) && /\b(double|long long)\b/.test(node.type)) {
    const isHalfLiteral = node.ancestors().some(({ kind }) => kind === 'UserDefinedLiteral');
    return !isHalfLiteral && 'MSL has no double or long long';
  }
  if (node.isFunction && /' .*\bvirtual\b/.test(node.text)) return 'MSL has no virtual functions';
  if (node.isFunction && /\) .*\bnoexcept\b/.test(node.type) && !isGenerated(node)) {
    return 'MSL has no noexcept';
  }
  if (isVariable(node) && node.type.includes('(*)(') && !isGenerated(node)) {
    return 'function pointers are not allowed';
  }
  return node.kind === 'CXXConstCastExpr' && 'const_cast hides a write from Metal';
}

/** @type {Rule} */
function recursion(node, shader) {
  const isCandidate = node.isFunction && node.kind !== 'CXXConstructorDecl';
  return isCandidate && shader.reachedFrom(node).has(node) && `${node.name} is recursive`;
}

/** @type {Rule} */
function names(node) {
  if (
    !/^(Var|ParmVar|Field|Function|CXXRecord|Enum|EnumConstant|Typedef|TypeAlias)Decl$/.test(
      node.kind,
    )
  ) {
    return false;
  }
  if (isReserved(node.name) || (node.isFunction && node.name === 'main')) {
    return `${node.name} is a reserved name`;
  }
  const isGlobal = node
    .ancestors()
    .every(
      ({ kind, text }) => /^(Namespace|\w+Template|Enum)Decl$/.test(kind) && !/ class /.test(text),
    );
  const clashes = isGlobal && node.scope === '::' && isInLibrary(node.name);
  return clashes && `${node.name} clashes with metal::${node.name}`;
}

/** @type {Rule} */
function storage(node) {
  if (node.kind !== 'VarDecl' || isGenerated(node)) return false;
  const owner = functionOf(node);
  if (!owner) {
    return (
      !node.type.includes('__global_host') && `${node.name} must be in the constant address space`
    );
  }
  if (/' .*\b(static|tls)\b/.test(node.text))
    return `${node.name}: a local variable cannot be static`;
  const misplaced = node.attributes.has('metalsim_variable') && !isKernel(owner);
  return misplaced && `${node.name}: only a kernel can declare threadgroup variables`;
}

/** @type {Rule} */
function explicitAddressSpace(node) {
  if (!isVariable(node) && node.kind !== 'FunctionDecl') return false;
  const type = node.isFunction ? node.writtenType.split('(')[0] : node.writtenType;
  const isBare = /[*&]/.test(type.replace(/<.*>|\[.*\]/g, '')) && !ADDRESS_SPACE.test(node.type);
  if (!isBare || isGenerated(node) || isInstantiated(node)) return false;
  const isMarked = node.attributes.has('thread') || node.attributes.has('metalsim_variable');
  return !isMarked && `${node.name}: a pointer or reference needs an explicit address space`;
}

/**
 * An object may leave its address space only to be copied, or to be an operand of the library.
 * @type {Rule}
 */
function addressSpaceConversion(node, shader) {
  if (!node.text.includes('<AddressSpaceConversion>')) return false;
  const user = node.ancestors().find(({ kind }) => kind !== 'ImplicitCastExpr');
  if (!user || node.kind !== 'ImplicitCastExpr' || node.type.endsWith('*')) {
    return 'a pointer or reference cannot change its address space';
  }
  if (/^CXX(Construct|TemporaryObject)Expr$/.test(user.kind)) return false;
  if (/^(Member|Call|CXXOperatorCall|CXXMemberCall)Expr$/.test(user.kind)) {
    const callee = [user, ...user.children[0].descendants()].find(({ kind }) =>
      /^(Member|DeclRef)Expr$/.test(kind),
    );
    const target = callee && shader.target(callee);
    if (!target || isGenerated(target)) return false;
    return `${target.name} takes an object in thread memory, not in another address space`;
  }
  return 'a pointer or reference cannot change its address space';
}

/** @type {Rule} */
function knownAttributes(node) {
  if (!node.kind.endsWith('Decl')) return false;
  const unknown = [...node.attributes.keys()].find(
    (name) => !INPUTS.has(name) && !OTHER_ATTRIBUTES.test(name),
  );
  return unknown && `unknown attribute [[${unknown}]]`;
}

/** @type {Rule} */
function kernelArgument(node) {
  if (node.kind !== 'ParmVarDecl' || !isKernel(node.parent)) return false;
  const [input, index] = inputOf(node) ?? [];
  if (!input) return `${node.name} needs an attribute, such as [[buffer(0)]]`;
  if (input === 'buffer' || input === 'threadgroup') {
    const space = input === 'buffer' ? /__global_(device|host).*[*&]/ : /__local.*[*&]/;
    if (!space.test(node.type)) return `${node.name} has the wrong address space for [[${input}]]`;
    return (Number(index) < 0 || Number(index) > 30) && `${node.name}: an index is from 0 to 30`;
  }
  const scalar = /^(const )?unsigned (int|short)$/.test(node.type);
  const vector = /Vector<unsigned (int|short), [23]>$/.test(node.type);
  const isValid = scalar || (vector && POSITIONS.has(input));
  return !isValid && `${node.name}: [[${input}]] cannot be of type ${node.writtenType}`;
}

/** @type {Rule} */
function kernelSignature(node, shader) {
  const target = shader.target(node);
  if (target && isKernel(target) && functionOf(node)) return 'a kernel cannot be called';
  if (!node.isFunction || !isKernel(node)) return false;
  if (!node.type.startsWith('void ')) return `${node.name}: a kernel returns void`;

  const parameters = parametersOf(node).filter((each) => !each.attributes.has('condition'));
  const inputs = parameters.map((parameter) => inputOf(parameter)?.join(' ').trim());
  const repeated = inputs.find((input, i) => input && inputs.indexOf(input) !== i);
  if (repeated) return `${node.name} has two arguments for ${repeated}`;

  for (const group of SAME_TYPE) {
    const members = parameters.filter((each) => group.includes(inputOf(each)?.[0] ?? ''));
    const types = new Set(members.map(({ type }) => type.replace('const ', '')));
    if (types.size > 1) return `${members.map(({ name }) => name).join(', ')} must have one type`;
  }

  const widths = parameters
    .filter((parameter) => POSITIONS.has(inputOf(parameter)?.[0] ?? ''))
    .map((parameter) => /, (\d)>$/.exec(parameter.type)?.[1]);
  return new Set(widths).size > 1 && `${node.name}: positions and sizes must have equal components`;
}

const RULES = [
  language,
  recursion,
  names,
  storage,
  explicitAddressSpace,
  addressSpaceConversion,
  knownAttributes,
  kernelArgument,
  kernelSignature,
];

/**
 * Casts leave no trace of `thread` in the tree, so they are looked for in the text.
 * @param {string} preprocessed
 */
function lintCasts(preprocessed) {
  const bareCast = /(?:_cast\s*<|(?<![\w>]\s*)\()\s*(?:const\s+)?[\w:]+(?:<[^<>]*>)?\s*[*&]\s*[>)]/;
  let file = '';
  let line = 0;
  return preprocessed.split('\n').flatMap((text) => {
    const marker = /^#line (\d+) "(.*)"/.exec(text);
    [file, line] = marker ? [marker[2], Number(marker[1]) - 1] : [file, line + 1];
    return bareCast.test(text) ? `${file}:${line}: a cast needs an explicit address space` : [];
  });
}

/**
 * @param {Declarations} shader
 * @param {string} preprocessed
 * @returns {string[]} a message for each fault
 */
function lint(shader, preprocessed) {
  const messages = new Set(lintCasts(preprocessed));
  for (const node of shader.nodes) {
    for (const rule of RULES) {
      const message = rule(node, shader);
      if (message) messages.add(`${node.place}: ${message}`);
    }
  }
  return [...messages];
}

module.exports = { inputOf, isKernel, lint, parametersOf };
