/**
 * Prefixes that a fleet of servers shares through Redis.
 *
 * @packageDocumentation
 */

export { type RedisClient, RedisStore, type RedisStoreOptions } from './prefix/stores/redis-store';
