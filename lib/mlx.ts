/**
 * Prompt caches exchanged with mlx-lm.
 *
 * @packageDocumentation
 */

export type { MlxLayout } from './formats/mlx/layout';
export { loadMlxPromptCache, type MlxLoadOptions } from './formats/mlx/load';
export { type MlxSaveOptions, saveMlxPromptCache } from './formats/mlx/save';
