import { spawnSync } from 'node:child_process';
import { join } from 'node:path';
import { findAddon } from '../../device/addon';
import { type Command, EXIT } from '../command';
import { print } from '../terminal';

const SCRIPT = join(__dirname, '../../../scripts/build-native.js');

export const command: Command = {
  description: `\
Compiles the addon inside the installed package, for when its install script was
skipped. It needs Apple's Command Line Tools on macOS, and a C++20 compiler, make
and Python 3 on Linux.`,
  operands: [],
  options: {},

  run() {
    // The script says what went wrong.
    if (spawnSync(process.execPath, [SCRIPT], { stdio: 'inherit' }).status !== 0)
      return EXIT.failed;
    print(`Done. metal-kv loads ${findAddon().path}`);
    return EXIT.ok;
  },
};
