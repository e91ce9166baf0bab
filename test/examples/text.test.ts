import assert from 'node:assert/strict';
import { test } from 'node:test';
import { TextStream } from '../../examples/server/text.ts';

/** The pieces that come of a text whose tokens are its bytes. */
function piecesOf(text, stops = []) {
  const stream = new TextStream((bytes) => Buffer.from(bytes).toString(), stops);
  const pieces = [];
  for (const byte of Buffer.from(text)) if (!stream.stopped) pieces.push(stream.push(byte));
  return [...pieces, stream.end()].filter(Boolean);
}

test('a character that spans tokens comes whole', () => {
  assert.deepEqual(piecesOf('é猫🦉!'), ['é', '猫', '🦉', '!']);
});

test('what may begin a stop string is held back until that is known', () => {
  assert.deepEqual(piecesOf('aabxabc!', ['abc']), ['a', 'abx']);
  assert.deepEqual(piecesOf('xab', ['abc']), ['x', 'ab']);
  assert.deepEqual(piecesOf('xab!', ['b', 'ab']), ['x']);
});
