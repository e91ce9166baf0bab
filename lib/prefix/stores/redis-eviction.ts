// Evicts in the right order on a server that evicts by LRU.
//
// Redis picks its victims from a random sample, by a clock of whole seconds. That leaves holes in
// many old prompts, and nothing after a hole can be used. So each server keeps a sorted set of our
// entries by their last use, and a write removes the oldest shortly before Redis would have to.

import type { Command, Shards } from './redis-shards';

/** KEYS[1] is the sorted set. ARGV has its lifetime, the bytes about to be written, and the names. */
const SCRIPT = `
local order, ttl, incoming = KEYS[1], tonumber(ARGV[1]), tonumber(ARGV[2])
local info = redis.call('INFO', 'memory')
local function field(name) return info:match('\\n' .. name .. ':(%S+)') end
local limit, policy = tonumber(field('maxmemory')), field('maxmemory_policy')
if limit == 0 or not policy:find('lru') then return end

-- Whether Redis would rather evict a key that is not ours.
local function hasOlderRival(name)
  local idle = redis.call('OBJECT', 'IDLETIME', name)
  for _ = 1, 16 do
    local key = redis.call('RANDOMKEY')
    if key and not redis.call('ZSCORE', order, key) and key ~= order
      and (policy == 'allkeys-lru' or redis.call('PTTL', key) > 0)
      and (redis.call('OBJECT', 'IDLETIME', key) or 0) > idle then return true end
  end
end

local used = field('used_memory') - (field('mem_not_counted_for_evict') or 0)
local excess = math.min(used + incoming - limit * 15 / 16, 2 * incoming)
for _ = 1, 256 do
  local oldest = redis.call('ZRANGE', order, 0, 0)[1]
  if not oldest then break end
  -- It may have expired, or have moved to another shard, which is an error here.
  if redis.pcall('EXISTS', oldest) == 1 then
    if excess <= 0 or hasOlderRival(oldest) then break end
    excess = excess - redis.call('MEMORY', 'USAGE', oldest)
    redis.call('DEL', oldest)
  end
  redis.call('ZREM', order, oldest)
end

local latest = tonumber(redis.call('ZRANGE', order, -1, -1, 'WITHSCORES')[2] or 0)
for i = 3, #ARGV do redis.call('ZADD', order, latest + i, ARGV[i]) end
if redis.call('PTTL', order) < ttl then redis.call('PEXPIRE', order, ARGV[1]) end`;

/** A shard with a hundredth of the slots lacks a name among so many once in 30,000 times. */
const ORDER_NAMES = 1024;

/**
 * The commands that rank `names` as the latest used, the last one highest, and make room for
 * `incomingBytes`. They never fail: where scripts are not allowed, Redis evicts by itself.
 */
export function markUsed(
  shards: Shards,
  { keyPrefix, ttl }: { keyPrefix: string; ttl: number },
  names: readonly string[],
  incomingBytes: number,
): Command[] {
  const byShard = new Map<string, Buffer[]>();
  for (const name of names) {
    const shard = shards.shardOf(name);
    if (!byShard.has(shard)) byShard.set(shard, []);
    byShard.get(shard)?.push(shards.onServer(name));
  }
  const commands: Command[] = [];
  // A script reaches only its own server, so each shard's set is the first name that lies on it.
  for (let i = 0; i < ORDER_NAMES && byShard.size > 0; i++) {
    const order = `${keyPrefix}~order-${i}`;
    const shard = shards.shardOf(order);
    const members = byShard.get(shard);
    if (!members) continue;
    byShard.delete(shard);
    const input = { keys: [order], arguments: [String(ttl), String(incomingBytes), ...members] };
    commands.push([order, (redis) => redis.eval(SCRIPT, input).catch(() => {})]);
  }
  return commands;
}
