// The README and the docs are shipped, so their links have to work inside the installed package.

import { execFileSync } from 'node:child_process';
import { readFileSync } from 'node:fs';
import { dirname, join } from 'node:path';
import { ROOT } from '../../scripts/run';
import { PAGES } from './blocks';

const command = ['pack', '--dry-run', '--json', '--ignore-scripts', '--foreground-scripts=false'];
const listing = execFileSync('npm', command, { cwd: ROOT, encoding: 'utf8' });
const shipped = Object.values(JSON.parse(listing))[0].files.map(({ path }) => path);

const read = (page) => readFileSync(join(ROOT, page), 'utf8');
const withoutBlocks = (markdown) => markdown.replace(/^( *)```[^]*?^\1```$/gm, '');

/** The anchors that GitHub gives to the headings. */
function anchorsOf(page) {
  const names = [...withoutBlocks(read(page)).matchAll(/^#+ (.+)$/gm)].map(([, heading]) =>
    heading
      .toLowerCase()
      .replace(/[^\p{L}\d _-]/gu, '')
      .replaceAll(' ', '-'),
  );
  return names.map((name, i) => {
    const before = names.slice(0, i).filter((other) => other === name).length;
    return before ? `${name}-${before}` : name;
  });
}

function brokenLinks(page, markdown) {
  const text = withoutBlocks(markdown).replace(/`[^`]*`/g, '');
  return [...text.matchAll(/(?:\]\(|^\[.+\]: |\b(?:src|href)=")([^\s)"]+)/gm)]
    .map(([, link]) => link)
    .filter((link) => {
      if (/^[a-z]+:/.test(link)) return false;
      const [path, anchor] = link.split('#');
      const target = path ? join(dirname(page), path) : page;
      if (!shipped.some((file) => `${file}/`.startsWith(join(target, '/')))) return true;
      return anchor && target.endsWith('.md') && !anchorsOf(target).includes(anchor);
    });
}

test.each(PAGES)('%s links only to files and headings that the tarball holds', (page) => {
  expect(brokenLinks(page, read(page))).toEqual([]);
});

test('a link to a test, to a missing page or to a missing heading is found', () => {
  const good = ['../include/', '#installing', '../README.md#metal-kv', 'https://nodejs.org'];
  const bad = ['../test/run.js', '../inc', 'gone.md', 'install.md#gone'];
  const markdown = [...good, ...bad].map((link) => `[\`text\`](${link})`).join(' ');
  expect(brokenLinks('docs/install.md', markdown)).toEqual(bad);
});
