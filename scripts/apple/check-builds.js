// Evaluates the macOS branches of binding.gyp and CMakeLists.txt, and checks that the commands which
// they would run agree with each other and with what the addon needs. Needs clang, lld and CMake.

const fs = require('node:fs');
const { join } = require('node:path');
const { nativeSources } = require('../native-sources');
const { ROOT, run, runCheck, seed } = require('./shared');
const { COMPILER, configureGyp, makePackage, setUpToolchain } = require('./toolchain');

const env = setUpToolchain();
const GYP = fs.readFileSync(join(ROOT, 'binding.gyp'), 'utf8');
const CMAKE = fs.readFileSync(join(ROOT, 'CMakeLists.txt'), 'utf8');

/**
 * @param {string} folder
 * @param {string[]} args
 * @returns {string[]} the lines of the commands that make would run
 */
function dryRun(folder, ...args) {
  return run('make', ['--dry-run', '--ignore-errors', ...args], { cwd: folder, env }).split('\n');
}

/** @param {string} text of binding.gyp */
function gypCommands(text) {
  const folder = makePackage('evaluate-gyp', { 'binding.gyp': text });
  const header = join(folder, 'build/generated/shader-source.h');
  fs.rmSync(header, { force: true });
  configureGyp(folder, env);
  // The shaders may be embedded while configuring, by a command that make never sees.
  const configured = fs.existsSync(header) ? [`node scripts/embed-shaders.js ${header}`] : [];
  return [...configured, ...dryRun(join(folder, 'build'))];
}

/** @param {string} text of CMakeLists.txt */
function cmakeCommands(text) {
  const folder = makePackage('evaluate-cmake', { 'CMakeLists.txt': text });
  const settings = {
    CMAKE_SYSTEM_NAME: 'Darwin',
    CMAKE_SYSTEM_VERSION: '22.0',
    CMAKE_BUILD_TYPE: 'Release',
    CMAKE_CXX_COMPILER: COMPILER,
    CMAKE_OBJCXX_COMPILER: COMPILER,
    CMAKE_CXX_COMPILER_WORKS: 'ON',
    CMAKE_OBJCXX_COMPILER_WORKS: 'ON',
  };
  const definitions = Object.entries(settings).map(([name, value]) => `-D${name}=${value}`);
  const build = join(folder, 'build');
  fs.rmSync(join(build, 'CMakeCache.txt'), { force: true });
  run('cmake', ['-G', 'Unix Makefiles', '-S', folder, '-B', build, ...definitions], { env });
  const target = 'CMakeFiles/metal_kv.dir';
  const link = fs.readFileSync(join(build, target, 'link.txt'), 'utf8');
  return [
    ...dryRun(build, '-f', `${target}/build.make`, `${target}/depend`, `${target}/build`),
    link,
  ];
}

/**
 * What the commands come to, in words that do not depend on the build system.
 * @param {string[]} lines
 * @returns {Record<string, string>}
 */
function summarize(lines) {
  /** @type {Record<string, string>} */
  const facts = {};
  for (const command of lines.filter((line) => line.trimStart().startsWith(COMPILER))) {
    // Of flags that contradict each other, the last one holds.
    const last = (/** @type {RegExp} */ flag) => [...command.matchAll(flag)].at(-1)?.[1] ?? '';
    const source = /src-native\/\S+\.(?:cc|mm)(?=\s|$)/.exec(command)?.[0];
    const subject = source ?? 'link';
    facts[`${subject} target`] = last(/-mmacosx-version-min=(\S+)/g);
    if (!source) {
      facts['link frameworks'] = [...command.matchAll(/-framework (\w+)/g)]
        .map(([, name]) => name)
        .sort()
        .join();
      facts['link undefined'] = last(/-undefined(?:,| -Xlinker | )(\w+)/g);
      continue;
    }
    facts[`${source} standard`] = last(/-std=\S*\+\+(\w+)/g);
    facts[`${source} exceptions`] = last(/-f(no-|)exceptions/g) ? 'off' : 'on';
    facts[`${source} rtti`] = last(/-f(no-|)rtti/g) ? 'off' : 'on';
    facts[`${source} contraction`] = last(/-ffp-contract=(\w+)/g);
    facts[`${source} visibility`] = last(/-fvisibility=(\w+)/g);
    facts[`${source} N-API`] = [...command.matchAll(/-D(NAPI_[\w=]+)/g)]
      .map(([, name]) => name)
      .sort()
      .join();
    if (source.endsWith('.mm')) facts[`${source} ARC`] = last(/-f((?:no-)?objc-arc)\b(?!-)/g);
  }
  facts['shaders embedded'] = String(
    lines.some((line) => /node"? +"?\S*embed-shaders\.js/.test(line)),
  );
  return facts;
}

function expectedFacts() {
  /** @type {Record<string, string>} */
  const facts = {
    'link target': '13.0',
    'link frameworks': 'CoreGraphics,Foundation,Metal',
    'link undefined': 'dynamic_lookup',
    'shaders embedded': 'true',
  };
  const ofEach = {
    target: '13.0',
    standard: '20',
    exceptions: 'on',
    rtti: 'on',
    contraction: 'off',
    visibility: 'hidden',
    'N-API': 'NAPI_CPP_EXCEPTIONS,NAPI_VERSION=8',
  };
  for (const source of [
    'src-native/module.cc',
    ...nativeSources('common'),
    ...nativeSources('metal'),
  ]) {
    for (const [name, value] of Object.entries(ofEach)) facts[`${source} ${name}`] = value;
    if (source.endsWith('.mm')) facts[`${source} ARC`] = 'objc-arc';
  }
  return facts;
}

/**
 * @param {string} file
 * @param {string[]} commands
 */
function check(file, commands) {
  const expected = expectedFacts();
  const actual = summarize(commands);
  return Object.keys({ ...expected, ...actual })
    .filter((key) => actual[key] !== expected[key])
    .map((key) => `${file}: ${key} is ${actual[key] || 'unset'}, not ${expected[key] ?? 'unset'}`);
}

const checkGyp = (text = GYP) => check('binding.gyp', gypCommands(text));
const checkCmake = (text = CMAKE) => check('CMakeLists.txt', cmakeCommands(text));

runCheck(
  'binding.gyp and CMakeLists.txt describe the same build for macOS',
  () => [...checkGyp(), ...checkCmake()],
  [
    [/ARC is unset/, () => checkGyp(seed(GYP, "OBJC_ARC': 'YES'", "OBJC_ARC': 'NO'"))],
    [/exceptions is off/, () => checkGyp(seed(GYP, "EXCEPTIONS': 'YES'", "EXCEPTIONS': 'NO'"))],
    [/target is 14.0/, () => checkGyp(seed(GYP, '13.0', '14.0'))],
    [
      /frameworks is Foundation,Metal,/,
      () => checkCmake(seed(CMAKE, '"-framework CoreGraphics"', '')),
    ],
    [/backend.mm target is unset/, () => checkCmake(seed(CMAKE, '${metal_sources} ', ''))],
  ],
);
