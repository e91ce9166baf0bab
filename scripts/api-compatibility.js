// Finds what an API report has removed or narrowed since a release. From the released report it
// writes a program that uses every declaration in it, and compiles that against the current one.

const { join } = require('node:path');
const ts = require('typescript');
const { ROOT } = require('./run');

/** @typedef {ts.ClassDeclaration | ts.InterfaceDeclaration} Shape */
/** @typedef {[subject: string, code: string]} Use a declaration, and a line that needs it */

/** @param {string} report */
function parse(report) {
  const code = /```ts\n([^]*)```/.exec(report)?.[1] ?? '';
  return ts.createSourceFile('report.d.ts', code, ts.ScriptTarget.Latest, true);
}

const printer = ts.createPrinter({ removeComments: true });

/** @param {ts.Node} node */
const textOf = (node) =>
  printer.printNode(ts.EmitHint.Unspecified, node, node.getSourceFile()).replace(/\s+/g, ' ');

/** @param {readonly ts.Node[]} nodes */
const angled = (nodes) => (nodes.length > 0 ? `<${nodes.map(textOf).join(', ')}>` : '');

/**
 * @param {ts.Declaration} node
 * @param {ts.ModifierFlags} flag
 */
const is = (node, flag) => (ts.getCombinedModifierFlags(node) & flag) !== 0;

/** @param {ts.SourceFile} report */
function declarationsIn(report) {
  return report.statements.flatMap((statement) => {
    /** @type {readonly ts.Node[]} */
    const nodes = ts.isVariableStatement(statement)
      ? statement.declarationList.declarations
      : [statement];
    return /** @type {ts.NamedDeclaration[]} */ (nodes).flatMap((node) =>
      node.name ? { name: textOf(node.name), node } : [],
    );
  });
}

/**
 * The names of the types that users pass in, and of those that they get back. A type can be both.
 * @param {ReturnType<typeof declarationsIn>} declarations
 */
function directionsOf(declarations) {
  const found = { passed: new Set(), returned: new Set() };
  const isType = (/** @type {ts.Node} */ node) =>
    ts.isInterfaceDeclaration(node) || ts.isTypeAliasDeclaration(node);
  const types = new Map(
    declarations.filter(({ node }) => isType(node)).map(({ name, node }) => [name, node]),
  );
  /** @type {(node: ts.Node, isPassed: boolean) => void} */
  const visit = (node, isPassed) => {
    const names = isPassed ? found.passed : found.returned;
    const type = ts.isIdentifier(node) && !names.has(node.text) && types.get(node.text);
    if (type) names.add(node.text);
    // The parameters of a callback go the other way again.
    ts.forEachChild(type || node, (child) => visit(child, isPassed !== ts.isParameter(child)));
  };
  for (const { node } of declarations) if (!isType(node)) visit(node, false);
  return found;
}

/**
 * A function with the released signature, which calls `target` or reads it.
 * @param {ts.NamedDeclaration & Partial<Pick<ts.SignatureDeclaration, 'type'>>} node
 * @param {string} target
 */
function forward(node, target) {
  const result = node.type ? `: ${textOf(node.type)}` : '';
  if (!ts.isFunctionLike(node) || ts.isAccessor(node)) return `()${result} => ${target}`;
  const { parameters, typeParameters } = node;
  const args = parameters.map((each) => (each.dotDotDotToken ? '...' : '') + textOf(each.name));
  return `${angled(typeParameters ?? [])}(${parameters.map(textOf)})${result} => ${target}(${args})`;
}

/**
 * @param {Shape | ts.TypeAliasDeclaration} node
 * @returns {{ generics: string, args: string }} its type parameters, as declared and as passed on
 */
function genericsOf({ typeParameters }) {
  const list = typeParameters ?? [];
  return { generics: angled(list), args: angled(list.map(({ name }) => name)) };
}

/**
 * @param {string} name
 * @param {Shape} shape
 * @param {boolean} isRead whether users rely on the types of its members, or only on their names
 * @returns {Use[]}
 */
function usesOfMembers(name, shape, isRead) {
  const { args } = genericsOf(shape);
  const generics = [`Self extends ${name}${args}`, ...(shape.typeParameters ?? []).map(textOf)];
  const inside = (/** @type {string} */ body) =>
    `<${generics}>(self: Self) => ${body.replace(/\bthis\b/g, 'Self')}`;
  /** @type {readonly (ts.NamedDeclaration & { questionToken?: ts.Node, type?: ts.TypeNode })[]} */
  const members = shape.members;
  const own = members.map((member) => {
    if (!member.name) return [`new ${name}`, inside(forward(member, `new ${name}${args}`))];
    const key = textOf(member.name);
    const path = key.startsWith('[') ? key : `.${key}`;
    const owner = is(member, ts.ModifierFlags.Static) ? name : 'self';
    const target = owner + path + (member.questionToken ? '!' : '');
    return [name + path, inside(isRead ? forward(member, target) : target)];
  });
  const bases = (isRead ? (shape.heritageClauses ?? []) : []).flatMap(({ types }) =>
    types.map((base) => [`${name} as ${textOf(base)}`, inside(`(): ${textOf(base)} => self`)]),
  );
  return /** @type {Use[]} */ ([...own, ...bases]);
}

/**
 * @param {ReturnType<typeof declarationsIn>} declarations of the release
 * @returns {Use[]}
 */
function usesOf(declarations) {
  const { passed, returned } = directionsOf(declarations);
  return declarations.flatMap(({ name, node }) => {
    if (ts.isClassDeclaration(node)) return usesOfMembers(name, node, true);
    const isInterface = ts.isInterfaceDeclaration(node);
    if (!isInterface && !ts.isTypeAliasDeclaration(node)) return [[name, forward(node, name)]];

    const { generics, args } = genericsOf(node);
    const [old, now] = [`Released${args}`, name + args];
    const definition = textOf(node).replace('export ', '').replace(name, 'Released');
    // A union must keep its members, and what users pass must still be enough. The rest may grow.
    const isMade = passed.has(name) || (!isInterface && ts.isUnionTypeNode(node.type));
    const [from, to] = isMade ? [old, now] : [now, old];
    /** @type {Use} */
    const whole = [name, `{ ${definition}; ${generics}(value: ${from}): ${to} => value }`];
    if (!isInterface) return [whole];
    return [
      ...(isMade ? [whole] : []),
      ...usesOfMembers(name, node, returned.has(name) || !isMade),
    ];
  });
}

/**
 * @param {{ released: string, current: string }[]} pairs the two reports of each entry point
 * @returns {string[][]} for each, what would break a program that was written against the release
 */
function findBreaks(pairs) {
  /** @type {Map<string, string>} */
  const files = new Map();
  const checks = pairs.map(({ released, current }, index) => {
    const [before, now] = [released, current].map(parse);
    const [old, declared] = [before, now].map(declarationsIn);
    const exported = (/** @type {typeof old} */ list) =>
      new Set(list.filter(({ node }) => is(node, ts.ModifierFlags.Export)).map(({ name }) => name));
    const [wasExported, isExported] = [old, declared].map(exported);
    const names = new Set(declared.map(({ name }) => name));
    // Types that are not exported can be renamed freely.
    const uses = usesOf(old.filter(({ name }) => names.has(name)));

    // A declaration file exports all that it declares. Line n of the program is use n.
    const path = join(ROOT, `released-${index}.ts`);
    const imports = before.statements.filter(ts.isImportDeclaration).map(textOf).join('');
    const header = `import { ${[...names]} } from './current-${index}';${imports}`;
    files.set(join(ROOT, `current-${index}.d.ts`), now.text);
    files.set(path, header + uses.map(([, code]) => `${code};`).join('\n'));
    return { path, uses, removed: [...wasExported].filter((name) => !isExported.has(name)) };
  });

  const options = { strict: true, lib: ['lib.es2023.d.ts'], types: ['node'], skipLibCheck: true };
  const host = ts.createCompilerHost(options);
  host.readFile = (path) => files.get(path) ?? ts.sys.readFile(path);
  host.fileExists = (path) => files.has(path) || ts.sys.fileExists(path);
  host.getCurrentDirectory = () => ROOT;
  const program = ts.createProgram([...files.keys()], options, host);

  return checks.map(({ path, uses, removed }) => {
    const file = /** @type {ts.SourceFile} */ (program.getSourceFile(path));
    const errors = [
      ...program.getSyntacticDiagnostics(file),
      ...program.getSemanticDiagnostics(file),
    ];
    return [
      ...removed.map((name) => `${name}: It is no longer exported.`),
      ...errors.map(({ start = 0, messageText }) => {
        const [subject] = uses[file.getLineAndCharacterOfPosition(start).line];
        return `${subject}: ${ts.flattenDiagnosticMessageText(messageText, '\n')}`;
      }),
    ];
  });
}

module.exports = { findBreaks };
