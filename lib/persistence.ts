// The main entry's share of files and stores.

export { loadCache, type LoadedCache, type LoadOptions } from './formats/cache-file/load';
export { saveCache, type SaveOptions } from './formats/cache-file/save';
export { DiskStore, type DiskStoreOptions } from './stores/disk-store';
export type { PrefixStore, StoreStats } from './stores/prefix-store';
