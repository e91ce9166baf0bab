// Names that mean something in MSL, though the simulator's <metal_stdlib> does not declare them.

const words = (/** @type {string} */ text) => new Set(text.trim().split(/\s+/));

/** Keywords, built-in types and macros: nothing may have one of these names. */
const RESERVED = words(`
  vertex fragment ray_data object_data threadgroup_imageblock restrict metal as_type assert
  half bfloat uchar ushort uint ulong llong ullong quad complex imaginary size_t ptrdiff_t NULL
`);

/** Vector and matrix types, and those wider ones that are set aside. */
const RESERVED_TYPE =
  /^(packed_)?(bool|u?char|u?short|u?int|u?long|half|bfloat|float|double)(2|3|4|8|16|[234]x[234])$/;

/** The macros for limits and for mathematical constants. */
const RESERVED_MACRO =
  /^((FLT|DBL|HALF|FP|M|HUGE|METAL)_[A-Z\d_]+|MAX(HALF|DOUBLE)|[SU]?(CHAR|SHRT|INT|L?LONG)_(MIN|MAX))$/;

/** Types and other non-functions of namespace metal, which a global name would be ambiguous with. */
const LIBRARY_TYPES = words(`
  access address array array_ref atomic atomic_bool atomic_float atomic_int atomic_uint atomic_ulong
  bias border_color command_buffer compare_func component conditional coord depth2d enable_if fast
  filter gradient2d gradient3d gradientcube imageblock integral_constant is_same level mag_filter
  matrix max_anisotropy mem_flags memory_order mesh min_filter min_lod_clamp mip_filter
  numeric_limits packed_vec precise quad_vote raytracing reduction sampler simd_vote simdgroup_matrix
  texture1d texture2d texture3d thread_scope topology true_type false_type uniform vec
`);

/** Functions of namespace metal. A function of the same name would join their overloads. */
const LIBRARY_FUNCTIONS = words(`
  abs absdiff acos addsat all any asin atan atan2 ceil clamp clz copysign cos cosh cross ctz
  determinant distance distance_squared divide dot exp exp10 exp2 extract_bits fabs faceforward fdim
  floor fma fmax fmax3 fmedian3 fmin fmin3 fmod fract frexp hadd ilogb insert_bits isfinite isinf
  isnan isnormal isordered isunordered ldexp length length_squared log log10 log2 mad24 madhi madsat
  max max3 median3 min min3 mix modf mul24 mulhi nextafter normalize popcount pow powr reflect
  refract reverse_bits rhadd rint rotate round rsqrt saturate select sign signbit sin sincos sinh
  smoothstep sqrt step subsat tan tanh transpose trunc
`);

const isReserved = (/** @type {string} */ name) =>
  RESERVED.has(name) || RESERVED_TYPE.test(name) || RESERVED_MACRO.test(name);

const isInLibrary = (/** @type {string} */ name) =>
  LIBRARY_TYPES.has(name) ||
  LIBRARY_FUNCTIONS.has(name) ||
  /^(simd|quad|simdgroup|atomic|pack|unpack)_/.test(name);

module.exports = { isInLibrary, isReserved };
