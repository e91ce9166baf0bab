import { spawn, spawnSync } from 'node:child_process';
import { once } from 'node:events';
import { mkdtempSync, writeFileSync } from 'node:fs';
import { createServer } from 'node:net';
import { join } from 'node:path';
import { setTimeout } from 'node:timers/promises';
import { createClient } from 'redis';

/** Whether to run the tests that need a server. In CI a missing one is a failure, not a skip. */
export const hasRedis = Boolean(process.env.CI) || !spawnSync('redis-server', ['--version']).error;
if (!hasRedis) console.warn('Redis is NOT tested: install redis-server.');

const host = '127.0.0.1';

/** `stop` kills the server, and may be repeated. */
async function launch(args, readyMessage = /ready to accept/i) {
  const server = spawn('redis-server', args, { stdio: ['ignore', 'pipe', 'inherit'] });
  let log = '';
  await new Promise((resolve, reject) => {
    server.stdout.on('data', (text) => readyMessage.test((log += text)) && resolve(server));
    server.on('error', reject).on('exit', () => reject(new Error(log)));
  });
  async function stop() {
    if (server.kill('SIGKILL')) await once(server, 'exit');
  }
  return { server, stop };
}

/** Starts a server that listens only on a socket in `folder`. */
export async function startRedis(folder) {
  const socket = join(folder, 'redis');
  const args = ['--port', '0', '--unixsocket', socket, '--save', '', '--dir', folder];
  return { socket, ...(await launch(args)) };
}

async function freePorts(count) {
  const listeners = Array.from({ length: count }, () => createServer().listen(0, host));
  await Promise.all(listeners.map((listener) => once(listener, 'listening')));
  const ports = listeners.map((listener) => listener.address().port);
  await Promise.all(listeners.map((listener) => once(listener.close(), 'close')));
  return ports;
}

/** Sentinels and clusters cannot use sockets. `admin` is a plain client of the server. */
async function startOnLoopback(folder, port, settings, isSentinel = false) {
  const dir = mkdtempSync(join(folder, 'redis-'));
  const file = join(dir, 'redis.conf');
  writeFileSync(file, [`bind ${host}`, `port ${port}`, `dir ${dir}`, ...settings].join('\n'));
  const { server, stop } = await (isSentinel
    ? launch([file, '--sentinel'], /\+monitor/)
    : launch([file, '--save', '']));
  const address = { host, port };
  const admin = await createClient({ socket: address })
    .on('error', () => {})
    .connect();
  return {
    address,
    server,
    admin,
    async stop() {
      if (admin.isOpen) admin.destroy();
      await stop();
    },
  };
}

/** A master, and a sentinel that knows it as 'main'. */
export async function startSentinel(folder) {
  const ports = await freePorts(2);
  const master = await startOnLoopback(folder, ports[0], []);
  const settings = [`sentinel monitor main ${host} ${ports[0]} 1`];
  return [master, await startOnLoopback(folder, ports[1], settings, true)];
}

/** Three masters, each of which goes on without the others. */
export async function startCluster(folder) {
  const ports = await freePorts(6);
  const nodes = [];
  for (const i of [0, 1, 2]) {
    const settings = ['enabled yes', `port ${ports[3 + i]}`, 'require-full-coverage no'];
    const node = await startOnLoopback(
      folder,
      ports[i],
      settings.map((line) => `cluster-${line}`),
    );
    const [start, end] = [i, i + 1].map((third) => Math.floor((16384 * third) / 3));
    await node.admin.clusterAddSlotsRange({ start, end: end - 1 });
    await node.admin.clusterSetConfigEpoch(i + 1);
    for (let j = 0; j < i; j++) {
      await node.admin.sendCommand(['CLUSTER', 'MEET', host, `${ports[j]}`, `${ports[3 + j]}`]);
    }
    nodes.push(node);
  }
  for (const { admin } of nodes) {
    await until(async () => /state:ok[^]*assigned:16384/.test(await admin.clusterInfo()));
  }
  return nodes;
}

export async function until(condition) {
  while (!(await condition())) await setTimeout(10);
}
