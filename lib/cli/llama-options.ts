// Options that several commands on llama.cpp states take.

import { MAX_CELL_EXT_BYTES } from '../formats/llama/arguments';
import type { Invocation, Option } from './command';
import { bigintOption, integerOption } from './values';

export const CELL_EXT_OPTION: Record<string, Option> = {
  'cell-ext-bytes': { value: 'N', help: "The size of a cell's M-RoPE data (default: detect)" },
};

export function cellExtBytesOf(options: Invocation['options']): number | undefined {
  return integerOption(options, 'cell-ext-bytes', MAX_CELL_EXT_BYTES);
}

export function parentIdOf(options: Invocation['options']): bigint | undefined {
  return bigintOption(options, 'parent-id', 2n ** 64n - 1n);
}
