// Ends the process with work in flight, in the way that its argument names.

const { startPrefill } = require('./work');

const { device, out } = startPrefill();
const ENDINGS = {
  forget() {},
  dispose: () => device.dispose(),
  await: () => out.read(),
  'dispose while awaiting'() {
    out.read().catch(() => {});
    device.dispose();
  },
  'process.exit'() {
    device.finished();
    process.exit(0);
  },
};

console.log(JSON.stringify(device.backend));
ENDINGS[process.argv[2]]();
