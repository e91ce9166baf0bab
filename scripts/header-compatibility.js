// Compares two versions of include/metal_kv.h. An addon that was compiled against the older one has
// its constants and the layout of its structs built in.

/** Its version is meant to rise, and its table of functions to grow at the end. */
const VERSION = 'METALKV_API_VERSION';
const TABLE = 'metalkv_api';

/**
 * @param {string} header
 * @returns {Map<string, string>} the value of each constant, and the members of each struct
 */
function declarationsOf(header) {
  const code = header.replace(/\/\/.*/g, '');
  const found = [
    ...code.matchAll(/#define (\w+) (.+)/g),
    ...code.matchAll(/struct (\w+) {(.*?)}/gs),
  ];
  return new Map(found.map(([, name, text]) => [name, text.replace(/\s+/g, ' ').trim()]));
}

/**
 * @param {string} released
 * @param {string} current
 * @returns {string[]} the names of the declarations that have changed or gone
 */
function findHeaderBreaks(released, current) {
  const now = declarationsOf(current);
  return [...declarationsOf(released)].flatMap(([name, before]) => {
    const after = now.get(name);
    if (name === VERSION) return Number(after) >= Number(before) ? [] : name;
    return (name === TABLE ? after?.startsWith(before) : after === before) ? [] : name;
  });
}

module.exports = { findHeaderBreaks };
