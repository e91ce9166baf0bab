import { spawn, spawnSync } from 'node:child_process';
import { once } from 'node:events';
import { join } from 'node:path';

/** Whether to run the tests that need a server. In CI a missing one is a failure, not a skip. */
export const hasRedis = Boolean(process.env.CI) || !spawnSync('redis-server', ['--version']).error;
if (!hasRedis) console.warn('Redis is NOT tested: install redis-server.');

/** Starts a server that listens only on a socket in `folder`. `stop` kills it, and may be repeated. */
export async function startRedis(folder) {
  const socket = join(folder, 'redis');
  const options = ['--port', '0', '--unixsocket', socket, '--save', '', '--dir', folder];
  const server = spawn('redis-server', options, { stdio: ['ignore', 'pipe', 'inherit'] });
  let log = '';
  await new Promise((resolve, reject) => {
    server.stdout.on('data', (text) => /ready to accept/i.test((log += text)) && resolve(server));
    server.on('error', reject).on('exit', () => reject(new Error(log)));
  });
  async function stop() {
    if (server.kill('SIGKILL')) await once(server, 'exit');
  }
  return { socket, server, stop };
}
