import { canBuildSimulator } from '../../../tools/metal-sim/build';

/** `describe`, or where the simulator cannot be built, a skipped suite whose name says why. */
export function describeSimulator(name: string, body: () => void): void {
  if (canBuildSimulator()) describe(name, body);
  else describe.skip(`${name} (skipped: the simulator needs Linux and clang 19 or later)`, body);
}
