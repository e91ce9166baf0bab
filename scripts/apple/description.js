// Apple's API as the objc2 project's Rust crates describe it. They are generated from the SDK's
// headers, keep the exact types, and are MIT licensed.

const fs = require('node:fs');
const { join } = require('node:path');
const { WORK, run } = require('./shared');

const MANIFEST = `
[package]
name = "description"
version = "0.0.0"
edition = "2021"

[lib]
path = "empty.rs"

[dependencies]
objc2-metal = { version = "=0.3.2", default-features = false }
objc2-foundation = { version = "=0.3.2", default-features = false }
# Generated from Xcode 14.2, whose SDK is that of macOS 13.
icrate = { version = "=0.0.2", default-features = false }

[workspace]
`;

function fetchCrates() {
  const folder = join(WORK, 'crates');
  const stamp = join(folder, 'fetched');
  if (!fs.existsSync(stamp) || fs.readFileSync(stamp, 'utf8') !== MANIFEST) {
    fs.mkdirSync(folder, { recursive: true });
    fs.writeFileSync(join(folder, 'Cargo.toml'), MANIFEST);
    fs.writeFileSync(join(folder, 'empty.rs'), '');
    run('cargo', ['vendor', '--quiet'], { cwd: folder });
    fs.writeFileSync(stamp, MANIFEST);
  }
  return join(folder, 'vendor');
}

/**
 * All the Rust in some folders, without comments. Inline functions are listed in TODO comments.
 * @param {string[]} folders
 */
function readRust(...folders) {
  const files = folders.flatMap((folder) =>
    fs
      .readdirSync(folder, { recursive: true, encoding: 'utf8' })
      .filter((file) => file.endsWith('.rs'))
      .map((file) => fs.readFileSync(join(folder, file), 'utf8')),
  );
  return files
    .join('\n')
    .replaceAll('// TODO: pub fn', 'pub fn')
    .replace(/^\s*\/\/.*\n/gm, '');
}

/**
 * A Rust type in the notation of declarations.js.
 * @param {string} rust
 * @returns {string}
 */
function notationOf(rust) {
  const type = rust.trim().replace(/^&/, '');
  const [, outer, inner] = /^(\w+)<(.*)>$/s.exec(type) ?? [];
  const pointee = /^\*(?:const|mut) (.*)/s.exec(type)?.[1];
  if (pointee) return `*${notationOf(pointee)}?`;
  if (outer === 'NonNull') return `*${notationOf(inner)}`;
  if (outer === 'Option') return `${notationOf(inner)}?`;
  if (outer === 'Result') return `${notationOf(inner.split(',')[0])}?`;
  if (outer === 'Retained' || outer === 'ProtocolObject')
    return notationOf(inner.replace(/^dyn /, ''));
  return outer ? `${outer}<${notationOf(inner)}>` : type;
}

/** @param {string} list `name: Type, ...` */
function fieldsOf(list) {
  const fields = list.matchAll(/(\w+): (.*?)\s*(?:,\s*(?=(?:pub |r#)?\w+: |$)|$)/gs);
  return [...fields].map(([, name, type]) => ({ name, type: notationOf(type) }));
}

/**
 * @param {string} parameters
 * @param {string} result
 */
function signatureOf(parameters, result = 'void') {
  const types = fieldsOf(parameters).flatMap(({ name, type }) => (name === 'this' ? [] : type));
  if (result.startsWith('Result<')) types.push('error');
  return `(${types.join(', ')}) ${notationOf(result)}`;
}

/** The facts of the description, under the keys that declarations.js uses. */
class Description {
  /** @type {Map<string, string>} */
  #facts = new Map();
  /** @type {Map<string, Set<string>>} the superclass and the protocols of each class and protocol */
  #parents = new Map();
  /** @type {Map<string, string>} unevaluated */
  #constants = new Map();

  constructor() {
    const vendor = fetchCrates();
    const rust = readRust(join(vendor, 'objc2-metal/src'), join(vendor, 'objc2-foundation/src'));
    const old = join(vendor, 'icrate/src/generated');
    this.wordsOfMacOs13 = new Set(
      readRust(join(old, 'Metal'), join(old, 'Foundation')).match(/(?:\w+:)+(?=_?\))|\w+/g),
    );
    this.#readTypes(rust);
    this.#readConstants(rust);
    this.#readMethods(rust);
  }

  /**
   * @param {string} key
   * @returns {string | undefined}
   */
  get(key) {
    const [kind, name, member] = key.split(' ');
    if (kind === 'constant') return this.#constants.has(name) ? this.#evaluate(name) : undefined;
    if (kind === 'inherits') return this.#lineage(name).has(member) ? 'true' : undefined;
    if (kind !== 'method') return this.#facts.get(key);
    return [...this.#lineage(name)].flatMap(
      (owner) => this.#facts.get(`method ${owner} ${member}`) ?? [],
    )[0];
  }

  /** @param {string} name */
  #lineage(name) {
    const names = new Set([name]);
    for (const each of names) this.#parents.get(each)?.forEach((parent) => names.add(parent));
    return names;
  }

  /**
   * @param {string} name
   * @param {string[]} parents
   */
  #addParents(name, parents) {
    const known = this.#parents.get(name) ?? [];
    this.#parents.set(
      name,
      new Set([...known, ...parents.map((each) => each.replace(/Protocol$/, ''))]),
    );
  }

  /** @param {string} rust */
  #readTypes(rust) {
    for (const [, name, parents] of rust.matchAll(/pub unsafe trait (\w+):([^{]*)\{/g)) {
      this.#addParents(name, parents.match(/\w+/g) ?? []);
    }
    for (const [, parent, name] of rust.matchAll(/unsafe impl(?:<.*?>)? (\w+) for (\w+)/g)) {
      this.#addParents(name, [parent]);
    }
    for (const [, name, fields] of rust.matchAll(/^pub struct (\w+) \{([^}]*)\}/gm)) {
      const list = fieldsOf(fields).map((field) => `${field.name}: ${field.type}`);
      this.#facts.set(`struct ${name}`, list.join(', '));
    }
    for (const [, name, type] of rust.matchAll(
      /^pub (?:struct|type) (\w+)(?:\(pub | = )(\w+)\)?;/gm,
    )) {
      this.#facts.set(`type ${name}`, type);
    }
    for (const [, name, type] of rust.matchAll(
      /pub type (\w+) =\s+\*mut block2::DynBlock<dyn Fn\((.*)\)>;/g,
    )) {
      this.#facts.set(`type ${name}`, `block(${notationOf(type).replace(/^\*/, '')})`);
    }
    const functions = /^\s*pub (?:extern "C-unwind" )?fn ((?:MTL|NS)\w+)\(([^)]*)\) -> ([^{;]+)/gm;
    for (const [, name, parameters, result] of rust.matchAll(functions)) {
      this.#facts.set(`function ${name}`, signatureOf(parameters, result));
    }
  }

  /** @param {string} rust */
  #readConstants(rust) {
    for (const [, name, value] of rust.matchAll(/^pub const (\w+): \w+ = ([^;]*);/gm)) {
      this.#constants.set(name, value);
    }
    const members = /^\s*impl (\w+)|alias = "(\w+)"[^;]*?const (\w+)(?:: Self)? =([^;]*);/gm;
    let owner = '';
    for (const [, type, alias, name, value] of rust.matchAll(members)) {
      owner = type ?? owner;
      if (alias) this.#constants.set(alias, value).set(`${owner}::${name}`, value);
    }
  }

  /**
   * @param {string} name
   * @returns {string}
   */
  #evaluate(name) {
    const arithmetic = (this.#constants.get(name) ?? name)
      .replace(/Self\b|\.0\b/g, '')
      .replace(/\b[A-Z][\w:]*/g, (other) =>
        this.#constants.has(other) ? `(${this.#evaluate(other)})` : other,
      );
    if (!/^[\d\s()+<|]+$/.test(arithmetic))
      throw new Error(`Cannot evaluate ${name}: ${arithmetic}`);
    return String(new Function(`return (${arithmetic})`)());
  }

  /** @param {string} rust */
  #readMethods(rust) {
    const owners = /^impl(?:<.*?>)? (\w+)(?:<.*>)? \{|pub unsafe trait (\w+)/.source;
    const methods =
      /#\[unsafe\(method\(([\w:]+?)_?\)\)\][^]*?fn \w+\(([^]*?)\)(?:\s*->\s*([^;]*?))?(?:\s+where[^;]*)?;/
        .source;
    let owner = '';
    for (const match of rust.matchAll(new RegExp(`${owners}|${methods}`, 'gm'))) {
      const [, type, trait, selector, parameters, result] = match;
      owner = type ?? trait ?? owner;
      if (!selector) continue;
      const sign = /&self|this: /.test(parameters) ? '-' : '+';
      this.#facts.set(`method ${owner} ${sign}${selector}`, signatureOf(parameters, result));
    }
  }
}

module.exports = { Description };
