/**
 * How a layer's rotary position embedding (RoPE) turns its keys. It treats some of each head's values as
 * pairs, and turns pair `i` of the token at `position` by the angle `position * frequencies[i]`.
 */
export interface Rope {
  /** The angle that each pair turns by from one position to the next, in radians. */
  frequencies: ArrayLike<number>;
  /**
   * Which values make a pair. With `n` frequencies, pair `i` is values `offset + i` and `offset + i + n`
   * of a head or, if this is true, values `offset + 2 * i` and `offset + 2 * i + 1`. Default false.
   */
  interleaved?: boolean;
  /** How many values at the start of each head are not turned. Default 0. */
  offset?: number;
}
