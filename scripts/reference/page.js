// Lays the declarations out as Markdown. A type stands after the first thing that names it, so that
// options are next to their function, and share its example.

/** @typedef {import('./declarations').Item} Item */
/** @typedef {{ name: string, text: string, items: Item[] }} EntryPoint */

/** @param {Item} item */
const titleOf = ({ name, kind }) => (kind === 'type' ? `type ${name}` : name);

/**
 * @param {string} text
 * @param {string} heading
 */
const link = (text, heading) =>
  `[${text}](#${heading.toLowerCase().replace(/[./]/g, '').replace(' ', '-')})`;

/** @param {Item[]} items */
const linksTo = (items) => items.map((item) => link(item.name, titleOf(item))).join(', ');

/** @param {string} signature one that is too long gets a line for each parameter or choice */
function wrap(signature) {
  if (signature.length <= 100) return signature;
  const [, head, parameters, tail] =
    /^((?:static |new )?\w+(?:<.*>)?\()(.*)(\).*)$/.exec(signature) ?? [];
  if (!head) return signature.replace(/ \| (?![^{]*})/g, '\n  | ');
  return `${head}\n  ${parameters.replace(/, (?=\w+\??:)/g, ',\n  ')},\n${tail}`;
}

/** @param {Item} member */
const bulletOf = ({ signatures, text }) =>
  `- \`${signatures[0]}\`${text && `: ${text.replaceAll('\n', '\n  ')}`}`;

class Page {
  /** @type {string[]} */
  blocks = [];
  /** @type {Set<Item>} */
  #written = new Set();
  #all;

  /** @param {EntryPoint[]} entryPoints */
  constructor(entryPoints) {
    this.#all = entryPoints.flatMap(({ items }) => items);
    for (const { name, text, items } of entryPoints) {
      this.blocks.push(`## ${name}`, text);
      const main = items.filter(({ kind }) => kind !== 'type');
      if (main.length > 1) this.blocks.push(linksTo(main));
      for (const item of [...main, ...items]) this.#addOnce(item);
    }
  }

  /** @param {Item} item */
  #addOnce(item) {
    if (this.#written.has(item)) return;
    this.#written.add(item);
    this.#add(item, `${item.kind === 'type' ? '####' : '###'} ${titleOf(item)}`);
  }

  /**
   * Members with an example get a heading. The others are listed, and share the item's example.
   * @param {Item} item
   * @param {string} heading
   */
  #add(item, heading) {
    const { name, kind, signatures, text, example, members } = item;
    if (!text || (!example && kind !== 'type')) {
      throw new Error(`${heading.replace(/#+ /, '')} needs JSDoc with a text and an @example`);
    }
    const headed = members.filter(
      (one) => one.example || (one.kind === 'function' && !one.isInherited),
    );
    const listed = members.filter((one) => !headed.includes(one));
    const words = new Set([item, ...listed].flatMap((one) => one.signatures.join().split(/\W/)));
    const named = this.#all.filter((other) => words.has(other.name) && other.name !== name);
    const own = signatures.filter((signature) => !/^(class|interface) \w+$/.test(signature));
    this.blocks.push(
      heading,
      own.length > 0 ? ['```text', ...own.map(wrap), '```'].join('\n') : '',
      text,
      listed.map(bulletOf).join('\n'),
      example ?? '',
      named.length > 0 ? `Types: ${linksTo(named)}` : '',
      headed.length > 0
        ? `Members: ${headed.map((one) => link(one.name, name + one.name)).join(', ')}`
        : '',
    );
    for (const other of named) if (other.kind === 'type') this.#addOnce(other);
    for (const member of headed) this.#add(member, `#### ${name}.${member.name}`);
  }
}

/**
 * @param {string} introduction
 * @param {EntryPoint[]} entryPoints
 */
function pageOf(introduction, entryPoints) {
  const contents = `Entry points: ${entryPoints.map(({ name }) => link(name, name)).join(', ')}`;
  return [introduction, contents, ...new Page(entryPoints).blocks].filter(Boolean).join('\n\n');
}

module.exports = { pageOf };
