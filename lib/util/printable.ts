/** What steers a terminal or reorders a line: control characters but the line feed, and bidi controls. */
const STEERING = /(?!\n)[\p{Control}\p{Bidi_Control}\u2028\u2029]/gu;

/**
 * Makes text safe to print, whoever wrote it. The escapes are those of JSON, as in `\u001b`, so JSON
 * keeps its meaning.
 */
export function printable(text: string): string {
  return text.replace(STEERING, (char) => `\\u${char.charCodeAt(0).toString(16).padStart(4, '0')}`);
}
