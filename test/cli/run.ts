import { runNode } from '../support/processes';

/** The arguments that make Node run the built command. */
export const COMMAND = [require.resolve('../../dist/cli/main.js')];

/** An environment in which the addon cannot be loaded. */
export const NO_ADDON = { ...process.env, METAL_KV_ADDON: '/nowhere/metal_kv.node' };

/** Runs `metal-kv` to its end. */
export const metalKv = (args: string[], options = {}) => runNode([...COMMAND, ...args], options);
