import { checkShader } from '../../tools/metal-sim/compiler';
import { describeSimulator } from './seeded/suite';

const PRELUDE = '#include <metal_stdlib>\nusing namespace metal;\n';

/** A kernel around some statements. */
const body = (statements: string) =>
  `struct Pair { float a; float b; float sum() const { return a + b; } };
  inline void twice(thread float& x) { x *= 2.0f; }
  kernel void k(device float* out [[buffer(0)]], constant Pair& pair [[buffer(1)]]) { ${statements} }`;

/** A kernel with these arguments. */
const taking = (parameters: string) => `kernel void k(${parameters}) {}`;

// In each source, «right|wrong» marks the one place where the two versions differ.
const FAULTS: [string, string, RegExp][] = [
  ['a double', body('«float|double» x = 1.0 + 2.0h; out[0] = x;'), /no double/],
  ['a long long', body('«long|long long» x = 1; out[0] = x;'), /no double or long long/],
  ['a lambda', body('out[0] = «1|[] { return 1; }()»;'), /no lambdas/],
  ['goto', body('«|goto end; end:;»'), /no goto/],
  ['C++17', body('if «|constexpr» (true) out[0] = 1;'), /C\+\+17 extension/],
  [
    'a designated initializer',
    body('Pair p = {«1, 2|.a = 1, .b = 2»}; out[0] = p.a;'),
    /designated/,
  ],
  ['a variable-length array', body('float a[«4|uint(pair.a)»]; a[0] = 1;'), /variable length/],
  ['a derived class', 'struct A {}; struct B «|: A» {};', /no derived classes/],
  ['a virtual function', 'struct A { «|virtual» void f() {} };', /virtual/],
  ['noexcept', 'void f() «|noexcept» {}', /no noexcept/],
  [
    'recursion',
    'int g(int n); int f(int n) { return g(n); } int g(int n) { return «n|f(n)»; }',
    /is recursive/,
  ],
  ['a function pointer', 'void f() {} void g() { «f()|auto p = &f; p()»; }', /function pointers/],
  ['a static local', body('«|static» float x = 0; out[0] = x;'), /cannot be static/],
  [
    'a global outside constant',
    '«constant|» constexpr uint kSize = 4;',
    /must be in the constant address space/,
  ],
  [
    'a threadgroup variable in a function',
    '«kernel|» void f() { threadgroup float x[4]; x[0] = 1; }',
    /only a kernel/,
  ],
  ['a pointer with no address space', 'void f(«thread|» float* x) {}', /explicit address space/],
  [
    'a reference with no address space',
    'template <class T> void f(«thread|» const T& x) {}',
    /explicit address space/,
  ],
  [
    'a cast with no address space',
    body('float x = 1; out[0] = *(«thread|» uint*)&x;'),
    /cast needs an explicit/,
  ],
  [
    'a cast between address spaces',
    body('out[0] = *reinterpret_cast<«device|thread» uint*>(out);'),
    /address space|not allowed/,
  ],
  [
    'a pointer into another address space',
    body('«device|thread» float* p = out; *p = 1;'),
    /cannot change its address space/,
  ],
  [
    'a reference into another address space',
    body('«device|thread» float& x = out[0]; x = 1;'),
    /cannot change its address space/,
  ],
  [
    'device memory for a thread parameter',
    body('float x = 1; twice(«x|out[0]»);'),
    /twice takes an object in thread memory/,
  ],
  [
    'a thread method on a constant object',
    body('Pair copy = pair; out[0] = «copy|pair».sum();'),
    /sum takes an object in thread memory/,
  ],
  ['a store to constant', body('«out[0]|pair.a» = 1;'), /const-qualified/],
  [
    'an implicit vector conversion',
    body('half4 h(1); float4 f = «float4(h)|h»; out[0] = f.x;'),
    /no viable conversion/,
  ],
  ['mixed vector operands', body('out[0] = (float4(1) + «float4|int4»(1)).x;'), /invalid operands/],
  ['too few components', body('out[0] = float4(1, 2, «3, 4|3»).x;'), /wrong number of components/],
  ['a component that is not there', body('out[0] = float2(1).«y|z»;'), /no such component/],
  [
    'the address of a component',
    body('float4 v(1); float x = 1; twice(«x|v.x»);'),
    /no matching function/,
  ],
  [
    'a vector as a condition',
    body('if («any|»(float4(1) > 0)) out[0] = 1;'),
    /not contextually convertible/,
  ],
  ['min of mixed types', body('out[0] = min(1U, «2U|2»);'), /no matching function/],
  ['as_type of another size', body('out[0] = as_type<«uint|ushort»>(1.0f);'), /types of one size/],
  ['a 64-bit shuffle', body('out[0] = simd_shuffle(«1U|1UL», 0);'), /no matching function/],
  ['an XOR of floats', body('out[0] = simd_«shuffle_xor(1.0f, 1)|xor(1.0f)»;'), /no matching/],
  ['a matrix of 16 x 16', body('simdgroup_matrix<float, «8, 8|16, 16»> m;'), /is 8 x 8/],
  ['a matrix of integers', body('simdgroup_matrix<«half|int», 8, 8> m;'), /holds half or float/],
  [
    'a matrix from thread memory',
    body('float own[64] = {}; simdgroup_float8x8 m; simdgroup_load(m, «out|own»);'),
    /no matching function/,
  ],
  [
    'a matrix from memory of another type',
    body('simdgroup_«float|half»8x8 m; simdgroup_load(m, out);'),
    /no matching function/,
  ],
  [
    "a lane's elements as a vector of two",
    body('simdgroup_float8x8 m(1); out[0] = m.thread_elements()«[0]|.x»;'),
    /no member named 'x'/,
  ],
  ['a function of the C library', body('out[0] = «exp|expf»(1.0f);'), /undeclared identifier/],
  ['a header of C++', '«|#include <cstdint>»', /file not found/],
  ['a reserved word', body('float «corner|vertex» = 1;'), /vertex is a reserved name/],
  ['a reserved scalar name', body('float «quads|quad» = 1;'), /quad is a reserved name/],
  ['the name of a macro', 'constant float «kPi|M_PI» = 3.14f;', /M_PI is a reserved name/],
  ['a reserved type name', 'struct «floats8|float8» {};', /float8 is a reserved name/],
  [
    'a global that clashes with the library',
    'constant float «shift|bias» = 1;',
    /clashes with metal::bias/,
  ],
  ['an unknown attribute', taking('device float* a [[buffer(0)«|, fast»]]'), /unknown attribute/],
  [
    'an argument with no attribute',
    taking('device float* a «[[buffer(0)]]|»'),
    /needs an attribute/,
  ],
  [
    'a buffer in thread memory',
    taking('«device|thread» float* a [[buffer(0)]]'),
    /wrong address space/,
  ],
  ['buffer 31', taking('device float* a [[buffer(«30|31»)]]'), /from 0 to 30/],
  [
    'a repeated index',
    taking('device float* a [[buffer(0)]], device float* b [[buffer(«1|0»)]]'),
    /two arguments for buffer 0/,
  ],
  [
    'a signed thread id',
    taking('«uint|int» id [[thread_position_in_grid]]'),
    /cannot be of type int/,
  ],
  [
    'positions of two widths',
    taking('uint2 a [[thread_position_in_grid]], «uint2|uint» b [[threadgroups_per_grid]]'),
    /equal components/,
  ],
  [
    'a position and its size in two types',
    taking(
      'uint3 a [[thread_position_in_threadgroup]], «uint3|ushort3» b [[threads_per_threadgroup]]',
    ),
    /a, b must have one type/,
  ],
  ['a kernel with a result', 'kernel «void k() {}|int k() { return 1; }»', /returns void/],
  ['a call to a kernel', '«|kernel» void f() {} kernel void k() { f(); }', /cannot be called/],
  [
    'a function constant as a size',
    'constant uint kSize «= 4|[[function_constant(0)]]»; struct A { float a[kSize]; };',
    /variable length|constant size/,
  ],
];

const version = (source: string, side: '$1' | '$2') =>
  PRELUDE + source.replace(/«(.*)\|(.*)»/, side);

describeSimulator("the simulator's shader compiler", () => {
  test.concurrent.each(FAULTS)('refuses %s', async (_, source, message) => {
    await expect(checkShader(version(source, '$1'))).resolves.toContain('registerShader');
    await expect(checkShader(version(source, '$2'))).rejects.toThrow(message);
  });

  test.each([
    ['size_t in an argument', taking('const constant size_t& stride [[buffer(0)]]')],
    ['thread after a method', 'struct A { A() thread {} int f() const thread { return 1; } };'],
    ['a name that only begins like a macro', 'struct A { int M_strides; };'],
  ])('takes %s, as MLX has it', async (_, source) => {
    await expect(checkShader(PRELUDE + source)).resolves.toContain('registerShader');
  });

  test('gives the file and line of a fault', async () => {
    const source = `${PRELUDE}#line 7 "store.metal"\nvoid f(\n  float* x) {}`;
    await expect(checkShader(source)).rejects.toThrow(/^store\.metal:8: x: /);
  });
});
