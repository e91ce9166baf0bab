// Reads clang's -ast-dump. The text form is used because the JSON form is some twenty times larger.

/** The namespace that the check wraps a shader in, so that only the shader is dumped. */
const NAMESPACE = 'metalsim_shader';

const FUNCTIONS = /^(Function|CXXMethod|CXXConstructor|CXXConversion|CXXDestructor)Decl$/;
const LOCATION = /(?:^|[< ])([^\s<>:']+):(\d+):\d+/g;

/** One line of the dump. */
class Node {
  /** @type {Node[]} */
  children = [];

  /**
   * @param {string} text
   * @param {Node | undefined} parent
   * @param {string} place file:line in the shader
   */
  constructor(text, parent, place) {
    this.text = text;
    this.parent = parent;
    this.place = place;
    this.kind = /^\w*/.exec(text)?.[0] ?? '';
    /** @type {string[]} its own, then those of the declarations that it refers to */
    this.addresses = text.match(/\b0x[0-9a-f]+/g) ?? [];
  }

  get isFunction() {
    return FUNCTIONS.test(this.kind);
  }

  /** The type with its outer aliases resolved. */
  get type() {
    const match = /'([^']*)'(?::'([^']*)')?/.exec(this.text);
    return match?.[2] ?? match?.[1] ?? '';
  }

  /** The type as the source spells it. */
  get writtenType() {
    return /'([^']*)'/.exec(this.text)?.[1] ?? '';
  }

  /** The name that a declaration declares, or '' if it has none. */
  get name() {
    const head = this.text.replace(/ '.*| definition.*| external$/, '');
    return / (\w+)(?: inline| nested)*\s*$/.exec(head)?.[1] ?? '';
  }

  /** The namespaces around a declaration, as a prefix for its name. */
  get scope() {
    const names = this.ancestors().filter((node) => node.kind === 'NamespaceDecl' && node.name);
    return names
      .reverse()
      .slice(1)
      .reduce((prefix, node) => `${prefix}${node.name}::`, '::');
  }

  /** The MSL attributes of a declaration, with their operands. */
  get attributes() {
    /** @type {Map<string, string>} */
    const attributes = new Map();
    for (const child of this.children.filter(({ kind }) => kind === 'AnnotateAttr')) {
      const [, name = '', text] = /"([\w:]+)(?:=(.*))?"\s*$/.exec(child.text) ?? [];
      const number = child.children[0]?.children[0]?.text.match(/^value: Int (-?\d+)/)?.[1];
      attributes.set(name, text ?? number ?? '');
    }
    return attributes;
  }

  /** @returns {Node[]} from the parent outwards */
  ancestors() {
    const nodes = [];
    for (let node = this.parent; node; node = node.parent) nodes.push(node);
    return nodes;
  }

  /** @returns {Node[]} this node and all below it */
  descendants(/** @type {Node[]} */ nodes = []) {
    nodes.push(this);
    for (const child of this.children) child.descendants(nodes);
    return nodes;
  }
}

/**
 * @param {string} dump
 * @returns {Node} the shader's namespace
 */
function parseAst(dump) {
  /** @type {Node[]} */
  const path = [];
  // The dump leaves out the file or line of a location where it is that of the one before.
  let file = '';
  let line = '';
  for (const row of dump.slice(dump.indexOf('NamespaceDecl')).trimEnd().split('\n')) {
    const indent = row.search(/[^|`\- ]/);
    if (indent < 0) continue;
    const text = row.slice(indent);
    let place = /^[^<]*<col:/.test(text) ? `${file}:${line}` : '';
    for (const location of text.replace(/'.*/, '').matchAll(LOCATION)) {
      if (location[1] !== 'line') file = location[1];
      line = location[2];
      place ||= `${file}:${line}`;
    }
    const parent = path[indent / 2 - 1];
    const node = new Node(text, parent, place || `${file}:${line}`);
    parent?.children.push(node);
    path[indent / 2] = node;
  }
  return path[0];
}

/** The functions and program-scope variables of a shader, and which of them each one uses. */
class Declarations {
  /** @type {Map<string, Node>} */
  #byAddress = new Map();
  /** @type {Map<Node, Set<Node>>} */
  #uses = new Map();

  /** @param {Node} root */
  constructor(root) {
    this.nodes = root.descendants();
    this.functions = this.nodes.filter((node) => node.isFunction);
    this.globals = this.nodes.filter(
      (node) => node.kind === 'VarDecl' && !node.ancestors().some((outer) => outer.isFunction),
    );
    for (const node of [...this.functions, ...this.globals]) {
      this.#byAddress.set(node.addresses[0], node);
      const earlier = / prev (0x\w+)/.exec(node.text)?.[1];
      if (earlier) this.#byAddress.set(earlier, node);
    }
  }

  /**
   * The shader's own function or variable that an expression names, if it names one.
   * @param {Node} expression
   */
  target(expression) {
    const isReference = expression.kind === 'DeclRefExpr' || expression.kind === 'MemberExpr';
    return isReference ? this.#byAddress.get(expression.addresses[1]) : undefined;
  }

  /**
   * Everything that `start` uses, however indirectly.
   * @param {Node} start
   */
  reachedFrom(start) {
    const reached = new Set(this.#usedBy(start));
    for (const node of reached) this.#usedBy(node).forEach((used) => reached.add(used));
    return reached;
  }

  /** @param {Node} user */
  #usedBy(user) {
    let used = this.#uses.get(user);
    if (!used) {
      used = new Set(user.descendants().flatMap((node) => this.#targets(node, user)));
      this.#uses.set(user, used);
    }
    return used;
  }

  /**
   * @param {Node} node
   * @param {Node} user
   */
  #targets(node, user) {
    const isConstruction = /^CXX(Construct|TemporaryObject)Expr$/.test(node.kind);
    if (!isConstruction || !node.type.includes(NAMESPACE)) return this.target(node) ?? [];
    // The dump does not say which constructor runs, so take every one of that struct.
    const name = /(\w+)(?:<.*)?$/.exec(node.type)?.[1];
    return this.functions.filter(
      (other) => other.kind === 'CXXConstructorDecl' && other.name === name && other !== user,
    );
  }
}

module.exports = { Declarations, NAMESPACE, Node, parseAst };
