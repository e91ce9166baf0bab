/** A seeded generator of integers in [0, bound). */
function makeRoll(seed) {
  let state = seed >>> 0;
  return (bound) => {
    state = (Math.imul(state, 1664525) + 1013904223) >>> 0;
    return Math.floor((state / 2 ** 32) * bound);
  };
}

module.exports = { makeRoll };
