// What a header declares about Metal and Foundation, as facts such as these:
//
//   method MTLDevice -newBufferWithLength:options:   (NSUInteger, MTLResourceOptions) MTLBuffer?
//   constant MTLStorageModeShared                    0
//   newer method MTLResidencySet -commit             true
//
// An object is written as its class or protocol, `*` marks any other pointer, and `?` may be null.
// What is marked API_AVAILABLE, or is in a class or protocol that is, has a fact that it is `newer`.

const { clang } = require('../../tools/metal-sim/building/toolchain');
const { run } = require('./shared');

/**
 * A node of clang's JSON syntax tree.
 * @typedef {object} Node
 * @property {string} id
 * @property {string} kind
 * @property {string} name
 * @property {Node[]} [inner]
 * @property {{ qualType: string }} type
 * @property {{ qualType: string }} returnType
 * @property {{ qualType: string }} fixedUnderlyingType
 * @property {boolean} [instance]
 * @property {string} [value]
 * @property {{ name: string }[]} [protocols]
 */

/** @type {Record<string, string>} */
const NAMES = {
  BOOL: 'bool',
  instancetype: 'Self',
  id: '*AnyObject',
  uint8_t: 'u8',
  uint64_t: 'u64',
  char: 'c_char',
  'unsigned long': 'c_ulong',
};

/**
 * @param {string} type as clang spells it
 * @returns {string}
 */
function notationOf(type) {
  const isNullable = /_Nullable[^*]*$/.test(type);
  const bare = type.replace(/\b(const|_Nullable|_Nonnull|__unsafe_unretained)\b/g, '').trim();
  if (/^NSError\s*\*\s*\*$/.test(bare)) return 'error';
  const [, element, length] = /^(.*)\[(\d+)\]$/.exec(bare) ?? [];
  if (length) return `[${notationOf(element)}; ${length}]`;
  const argument = /^void \(\^\s*\)\((.*)\)$/.exec(bare)?.[1];
  if (argument) return `block(${notationOf(argument)})`;

  const objects = bare
    .replace(/id<(\w+)>/g, '$1')
    .replace(/(NSString|NSError|Options|Values|Descriptor|>) ?\*/g, '$1');
  const [, name, star] = /^(.*?)\s*(\*?)$/.exec(objects) ?? [];
  const pointee = name === 'void' && star ? 'c_void' : (NAMES[name] ?? name);
  return `${star}${pointee}${name === 'id' ? '?' : ''}${isNullable ? '?' : ''}`;
}

const childrenOf = (/** @type {Node} */ node, /** @type {string} */ kind) =>
  (node.inner ?? []).filter((child) => child.kind === kind);

/**
 * @param {Node} node a method or function
 * @param {string} result
 */
function signatureOf(node, result) {
  const types = childrenOf(node, 'ParmVarDecl').map(({ type }) => notationOf(type.qualType));
  return `(${types.join(', ')}) ${notationOf(result)}`;
}

const isMarked = (/** @type {Node} */ node) => childrenOf(node, 'AnnotateAttr').length > 0;

/** @type {(node: Node) => string | undefined} */
const valueOf = (node) => node.value ?? node.inner?.map(valueOf)[0];

/**
 * @param {Node} node
 * @param {Node} previous the declaration before it
 * @returns {[string, string][]}
 */
function factsOf(node, previous) {
  switch (node.kind) {
    case 'LinkageSpecDecl':
      return (node.inner ?? []).flatMap((child) => factsOf(child, node));
    case 'FunctionDecl':
      if (node.name.startsWith('metalsim_')) return [];
      return [[`function ${node.name}`, signatureOf(node, node.type.qualType.split('(')[0])]];
    case 'EnumDecl': {
      /** @type {[string, string][]} */
      const facts = childrenOf(node, 'EnumConstantDecl').map((each) => [
        `constant ${each.name}`,
        `${valueOf(each)}`,
      ]);
      return node.name
        ? [[`type ${node.name}`, node.fixedUnderlyingType.qualType], ...facts]
        : facts;
    }
    case 'TypedefDecl': {
      if (previous.kind !== 'CXXRecordDecl')
        return [[`type ${node.name}`, notationOf(node.type.qualType)]];
      const fields = childrenOf(previous, 'FieldDecl').map(
        ({ name, type }) => `${name}: ${notationOf(type.qualType)}`,
      );
      return [[`struct ${node.name}`, fields.join(', ')]];
    }
    case 'ObjCInterfaceDecl':
    case 'ObjCProtocolDecl': {
      /** @type {[string, string][]} */
      const parents = (node.protocols ?? []).map(({ name }) => [
        `inherits ${node.name} ${name}`,
        'true',
      ]);
      const methods = childrenOf(node, 'ObjCMethodDecl').flatMap((method) => {
        const key = `method ${node.name} ${method.instance ? '-' : '+'}${method.name}`;
        /** @type {[string, string][]} */
        const facts = [[key, signatureOf(method, method.returnType.qualType)]];
        if (isMarked(node) || isMarked(method)) facts.push([`newer ${key}`, 'true']);
        return facts;
      });
      return [...parents, ...methods];
    }
    default:
      return [];
  }
}

// The Objective-C runtime's own, for which the Mach-O build has Apple's open-source headers.
const RUNTIME = /^(NSObject|NSU?Integer|BOOL|SEL|id|Class|Protocol|instancetype|__\w+|\w+_t)$/;

/**
 * @param {string} header Objective-C++ that includes only the C library's headers
 * @returns {Map<string, string>}
 */
function declarationsOf(header) {
  const flags = '-x objective-c++ -target arm64-apple-macos13 -U__APPLE__ -ffreestanding -w';
  // In the dump these attributes hide whether a result may be null.
  const input = header.replace(/(?<!#define )NS_RETURNS_\w+/g, '');
  const dump = ['-fsyntax-only', '-Xclang', '-ast-dump=json', '-'];
  /** @type {Node[]} */
  const nodes = JSON.parse(run(clang().command, [...flags.split(' '), ...dump], { input })).inner;
  return new Map(
    nodes.flatMap((node, i) => (RUNTIME.test(node.name) ? [] : factsOf(node, nodes[i - 1]))),
  );
}

module.exports = { declarationsOf };
