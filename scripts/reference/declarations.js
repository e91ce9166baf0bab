// Reads the package's public declarations, with their JSDoc, from the typings in dist/.

const { join, posix } = require('node:path');
const ts = require('typescript');
const manifest = require('../../package.json');
const { ROOT } = require('../run');

/**
 * @typedef {object} Item a class, function or type, or a member of one
 * @property {string} name
 * @property {'class' | 'function' | 'type' | 'property'} kind
 * @property {string[]} signatures one for each overload; a class has its heritage and constructor
 * @property {string} text Markdown
 * @property {string | undefined} example a fenced block
 * @property {boolean} isInherited whether a base class or an interface declares it too
 * @property {Item[]} members
 */

const printer = ts.createPrinter({ removeComments: true });

/** @param {ts.Node} node */
const print = (node) =>
  printer
    .printNode(ts.EmitHint.Unspecified, node, node.getSourceFile())
    .replace(/\s+/g, ' ')
    .replace(/^(export )?(declare )?(function )?|;$|;(?= })/g, '');

/** @param {ts.NamedDeclaration} node */
const nameOf = (node) => (node.name ? print(node.name) : '');

/** @param {ts.NamedDeclaration} node */
const isPublic = (node) =>
  !(ts.getCombinedModifierFlags(node) & ts.ModifierFlags.Private) && /^\w|^$/.test(nameOf(node));

/** @param {ts.Node} node */
const hasMembers = (node) => ts.isClassDeclaration(node) || ts.isInterfaceDeclaration(node);

/**
 * A declaration as a user would read it: a getter as a property, and a class without its body.
 * @param {ts.NamedDeclaration} node
 */
function signatureOf(node) {
  const text = print(node);
  if (hasMembers(node)) return text.slice(0, text.indexOf(' {'));
  if (ts.isConstructorDeclaration(node)) {
    return text.replace('constructor', `new ${nameOf(node.parent)}`);
  }
  const plain = text.replace(/^(abstract |readonly )+/, '').replace(/^get (\w+)\(\)/, '$1');
  return /^\w+\?:/.test(plain) ? plain.replaceAll(' | undefined', '') : plain;
}

/** @param {ts.JSDoc | ts.JSDocTag} node */
const commentOf = ({ comment }) => ts.getTextOfJSDocComment(comment) ?? '';

/** @param {readonly ts.Node[]} nodes */
function documentationOf(nodes) {
  const comments = nodes.flatMap((node) => ts.getJSDocCommentsAndTags(node).filter(ts.isJSDoc));
  const tags = comments.flatMap((comment) => [...(comment.tags ?? [])]);
  const example = tags.find(({ tagName }) => tagName.text === 'example');
  const notes = tags
    .filter((tag) => tag !== example && tag.comment)
    .map((tag) => {
      const subject = ts.isJSDocParameterTag(tag) ? `\`${tag.name.getText()}\`` : tag.tagName.text;
      return `- ${subject}: ${commentOf(tag).replace(/^- /, '')}`;
    });
  return {
    text: [...comments.map(commentOf), ...notes].join('\n\n'),
    example: example && commentOf(example),
  };
}

/**
 * @param {ts.TypeChecker} checker
 * @param {ts.NamedDeclaration[]} overloads
 * @param {ts.Type[]} [bases] what the class of a member extends or implements
 * @returns {Item}
 */
function itemOf(checker, overloads, bases = []) {
  const [node] = overloads;
  const name = nameOf(node);
  /** @type {ts.NamedDeclaration[]} */
  const members = hasMembers(node) ? [...node.members].filter(isPublic) : [];
  const heritage = (hasMembers(node) ? (node.heritageClauses ?? []) : [])
    .flatMap(({ types }) => types)
    .map((type) => checker.getTypeAtLocation(type));
  const nodes = [...overloads, ...members.filter(ts.isConstructorDeclaration)];
  const named = (/** @type {string} */ wanted) => members.filter((one) => nameOf(one) === wanted);
  return {
    name,
    kind: kindOf(node),
    signatures: nodes.map(signatureOf),
    ...documentationOf(nodes),
    isInherited: bases.some((base) => base.getProperty(name)),
    members: [...new Set(members.map(nameOf))]
      .filter(Boolean)
      .map((member) => itemOf(checker, named(member), heritage)),
  };
}

/**
 * @param {ts.Node} node
 * @returns {Item['kind']}
 */
function kindOf(node) {
  if (ts.isClassDeclaration(node)) return 'class';
  if (ts.isFunctionDeclaration(node) || ts.isMethodDeclaration(node)) return 'function';
  return ts.isInterfaceDeclaration(node) || ts.isTypeAliasDeclaration(node) ? 'type' : 'property';
}

/** Each entry point, with its exports in their order. One that two have is listed in the first. */
function readEntryPoints() {
  const entries = Object.entries(manifest.exports).flatMap(([path, entry]) =>
    typeof entry === 'object'
      ? { name: posix.join(manifest.name, path), file: join(ROOT, entry.types) }
      : [],
  );
  // Nothing is checked here, so the typings of JavaScript and Node need not be loaded.
  const files = entries.map(({ file }) => file);
  const program = ts.createProgram(files, { noLib: true, types: [] });
  const checker = program.getTypeChecker();
  const seen = new Set();
  return entries.map(({ name, file }) => {
    const source = /** @type {ts.SourceFile} */ (program.getSourceFile(file));
    const symbols = checker
      .getExportsOfModule(/** @type {ts.Symbol} */ (checker.getSymbolAtLocation(source)))
      .map((symbol) => checker.getAliasedSymbol(symbol))
      .filter((symbol) => !seen.has(symbol));
    for (const symbol of symbols) seen.add(symbol);
    return {
      name,
      text: documentationOf(source.statements.slice(0, 1)).text,
      items: symbols.map(({ declarations = [] }) => itemOf(checker, declarations)),
    };
  });
}

module.exports = { readEntryPoints };
