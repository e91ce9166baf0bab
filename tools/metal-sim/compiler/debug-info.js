const { basename } = require('node:path');

/** Finds the line of the shader, not of the library, that an instruction comes from. */
class DebugInfo {
  /** @type {Map<string | undefined, string>} */
  #nodes;

  /**
   * @param {string} ir
   * @param {string} libraryFolder
   */
  constructor(ir, libraryFolder) {
    this.#nodes = new Map([...ir.matchAll(/^!(\d+) = (.*)$/gm)].map(([, id, text]) => [id, text]));
    this.libraryFolder = libraryFolder;
  }

  /**
   * @param {string | undefined} id
   * @param {string} name
   */
  #field(id, name) {
    return new RegExp(`\\b${name}: [!"]?([^,")]*)`).exec(this.#nodes.get(id) ?? '')?.[1];
  }

  /** @param {string} instruction */
  placeOf(instruction) {
    let id = /!dbg !(\d+)/.exec(instruction)?.[1];
    for (; id; id = this.#field(id, 'inlinedAt')) {
      const file = this.#field(this.#field(this.#field(id, 'scope'), 'file'), 'filename') ?? '';
      const line = Number(this.#field(id, 'line'));
      if (line > 0 && !file.includes(`${basename(this.libraryFolder)}/`)) return { file, line };
    }
    return undefined;
  }
}

module.exports = { DebugInfo };
