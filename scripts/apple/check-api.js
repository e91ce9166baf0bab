// Checks each selector, type and enum value of the simulator's headers against Apple's, and that
// macOS 13 has it unless it is marked as newer. Needs clang and cargo.

const { readFileSync } = require('node:fs');
const { join } = require('node:path');
const { declarationsOf } = require('./declarations');
const { Description } = require('./description');
const { STAND_INS, runCheck, seed } = require('./shared');

const description = new Description();
const header = ['Foundation/Foundation.h', 'Metal/Metal.h']
  .map((file) => readFileSync(join(STAND_INS, file), 'utf8').replace(/^#import .*/m, ''))
  .join('\n');

/** @param {string} text */
function check(text) {
  const declarations = declarationsOf(text);
  return [...declarations].flatMap(([key, ours]) => {
    if (key.startsWith('newer ')) return [];
    const theirs = description.get(key);
    if (theirs === undefined) return `${key}: Apple has none`;
    if (theirs !== ours) return `${key}: Apple has ${theirs}, the simulator ${ours}`;
    const name = key.replace(/.*[ +-]/, '');
    // An old protocol may have gained a new parent.
    const mayBeNew = declarations.has(`newer ${key}`) || key.startsWith('inherits ');
    return mayBeNew || description.wordsOfMacOs13.has(name) ? [] : `${key}: macOS 13 has none`;
  });
}

/** @type {[RegExp, string, string][]} */
const FAULTS = [
  [/-endEncode: Apple has none/, 'endEncoding', 'endEncode'],
  [
    /MTLCommandQueue -commit: Apple has none/,
    '>)commandBuffer;',
    '>)commandBuffer; - (void)commit;',
  ],
  [/registryID: Apple has \(\) u64/, 'uint64_t registryID', 'NSUInteger registryID'],
  [
    /newCommandQueue: Apple has \(\) MTLCommandQueue\?/,
    'nullable id<MTLCommandQueue>',
    'id<MTLCommandQueue>',
  ],
  [/-setMaxBufferLength:/, '(readonly) NSUInteger maxBufferLength', ' NSUInteger maxBufferLength'],
  [/MTLDataTypeUInt: Apple has 33/, 'MTLDataTypeUInt = 33', 'MTLDataTypeUInt = 34'],
  [/type MTLDataType: Apple has NSUInteger/, 'MTLDataType : NSUInteger', 'MTLDataType : NSInteger'],
  [/struct NSFastEnumerationState/, 'extra[5]', 'extra[4]'],
  [/inherits MTLFunction MTLResource/, 'MTLFunction <NSObject>', 'MTLFunction <MTLResource>'],
  [/3_2: macOS 13 has none/, 'MTLLanguageVersion3_0 = 196608', 'MTLLanguageVersion3_2 = 196610'],
  [/-addResidencySet:: macOS 13 has none/, 'set API_AVAILABLE(macos(15.0));', 'set;'],
  [
    /-encodeWaitForEvent:value:: Apple has \(MTLEvent, u64/,
    '(id<MTLEvent>)',
    '(id<MTLSharedEvent>)',
  ],
];

runCheck(
  `the simulator's ${declarationsOf(header).size} declarations are Apple's`,
  () => check(header),
  FAULTS.map(([expected, right, wrong]) => [expected, () => check(seed(header, right, wrong))]),
);
