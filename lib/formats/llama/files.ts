// The codec from file to file, in a few megabytes of memory.

import * as check from '../../util/check';
import { MetalKVError } from '../../util/errors';
import { filePath, type InputFile, withInputFile } from '../../util/io/file';
import { publishFile } from '../../util/io/publish';
import {
  checkCellExtBytes,
  checkEncodeOptions,
  checkParentId,
  ENCODE_OPTIONS,
  type EncodeOptions,
  type InspectOptions,
} from './arguments';
import { compareStates, type Refusal } from './compare';
import { openDelta, verifyDelta, verifyParent, writeState } from './decode';
import { writeDelta } from './encode';
import { FileSink, FileSource } from './file-io';
import { inspect, type Inspection } from './inspect';
import { type Advance, runAsync, type Sink, type Steps } from './steps';

/** The file that holds a delta's parent. */
export interface ParentFile {
  /** Your own name for it. If left out, encoding records 0, and decoding goes by the bytes alone. */
  id?: number | bigint | undefined;
  /** Where it is. */
  path: string | URL;
}

/** Options for work on files, which may take minutes. */
export interface FileOptions {
  /** Stops the work. Nothing is written, and the call rejects with the signal's reason. */
  signal?: AbortSignal | undefined;
  /** Called often with the part of the work that is done, from 0 to 1. */
  onProgress?: ((fraction: number) => void) | undefined;
}

/** The sizes of a state and of its delta. */
export interface DeltaSizes {
  /** The size of the whole child. */
  stateBytes: number;
  /** The size of the delta. */
  deltaBytes: number;
  /** The K and V bytes taken from the parent. */
  sharedBytes: number;
}

/** @internal */
export const FILE_OPTIONS = ['signal', 'onProgress'] as const;

/**
 * `encodeDelta` for files of any size, without blocking the event loop. The output appears whole or
 * not at all, and is never one of the inputs. Where `encodeDelta` gives `null`, so does this, and
 * writes nothing.
 *
 * @example
 * ```ts
 * const parent = { path: 'system.bin' };
 * const sizes = await encodeDeltaFile('chat.bin', parent, 'chat.delta', { minSavedBytes: 0 });
 * console.log(sizes && sizes.deltaBytes < sizes.stateBytes); // true
 * ```
 */
export async function encodeDeltaFile(
  child: string | URL,
  parent: ParentFile,
  output: string | URL,
  options?: EncodeOptions & FileOptions,
): Promise<DeltaSizes | null> {
  const result = await encodeFileOrRefuse(child, parent, output, options);
  return 'reason' in result ? null : result;
}

/**
 * `encodeDeltaFile`, with the reason in place of `null`.
 *
 * @internal
 */
export async function encodeFileOrRefuse(
  child: string | URL,
  parent: ParentFile,
  output: string | URL,
  options?: EncodeOptions & FileOptions,
): Promise<DeltaSizes | Refusal> {
  const given = check.options('options', options, [...ENCODE_OPTIONS, ...FILE_OPTIONS]);
  const settings = checkEncodeOptions(given);
  return convert(filePath('child', child), parent, output, given, async (job) => {
    const { input, parent } = job;
    const advance = job.track(2 * input.size + parent.source.size);
    const comparison = await job.run(compareStates(input, parent.source, settings, advance));
    if ('reason' in comparison) return comparison;
    const named = { ...parent, id: parent.id ?? 0n };
    await job.publish((sink) => writeDelta(comparison, input, named, sink, advance));
    const { deltaBytes, sharedBytes } = comparison;
    return { stateBytes: input.size, deltaBytes, sharedBytes };
  });
}

/**
 * `decodeDelta` for files of any size. The output appears whole or not at all, and is never one of
 * the inputs.
 *
 * @example
 * ```ts
 * await decodeDeltaFile('chat.delta', { path: 'system.bin' }, 'restored.bin');
 * console.log(readFileSync('restored.bin').equals(readFileSync('chat.bin'))); // true
 * ```
 */
export async function decodeDeltaFile(
  delta: string | URL,
  parent: ParentFile,
  output: string | URL,
  options?: FileOptions,
): Promise<DeltaSizes> {
  const given = check.options('options', options, FILE_OPTIONS);
  return convert(filePath('delta', delta), parent, output, given, async (job) => {
    const { input, parent } = job;
    const header = await job.run(openDelta(input));
    const advance = job.track(parent.source.size + input.size + header.stateBytes);
    await job.run(verifyParent(header, parent, advance));
    const plan = await job.run(verifyDelta(header, input, advance));
    await job.publish((sink) => writeState(plan, input, parent.source, sink, advance));
    const { stateBytes, sharedBytes } = header;
    return { stateBytes, deltaBytes: input.size, sharedBytes };
  });
}

/**
 * `inspectState` for a file of any size. It does not read a state's keys and values.
 *
 * @example
 * ```ts
 * console.log((await inspectStateFile('chat.delta')).kind); // delta
 * ```
 */
export async function inspectStateFile(
  path: string | URL,
  options?: InspectOptions & Pick<FileOptions, 'signal'>,
): Promise<Inspection> {
  const given = check.options('options', options, ['cellExtBytes', 'signal']);
  const cellExtBytes = checkCellExtBytes(given.cellExtBytes);
  const signal = check.signal(given.signal);
  return withInputFile(filePath('path', path), (file) =>
    runAsync(inspect(new FileSource(file), cellExtBytes), signal),
  );
}

type UncheckedFileOptions = Partial<Record<keyof FileOptions, unknown>>;

/** @internal */
export function checkFileOptions({ signal, onProgress }: UncheckedFileOptions): FileOptions {
  return { signal: check.signal(signal), onProgress: check.listener('onProgress', onProgress) };
}

/** Checks the arguments that both directions take, and keeps the inputs open while `work` runs. */
function convert<T>(
  inputPath: string,
  parent: unknown,
  output: unknown,
  options: UncheckedFileOptions,
  work: (job: Conversion) => Promise<T>,
): Promise<T> {
  const { id, path } = check.options('parent', parent, ['id', 'path']);
  const parentId = id === undefined ? undefined : checkParentId(id);
  const parentPath = filePath('parent.path', path);
  const outputPath = filePath('output', output);
  const fileOptions = checkFileOptions(options);

  return withInputFile(parentPath, (parentFile) =>
    withInputFile(inputPath, async (inputFile) => {
      await refuseOverwriting([parentFile, inputFile], outputPath);
      return work(new Conversion(inputFile, parentFile, parentId, outputPath, fileOptions));
    }),
  );
}

/** @internal */
export async function refuseOverwriting(inputs: InputFile[], output: string): Promise<void> {
  for (const input of inputs) {
    if (!(await input.isAt(output))) continue;
    const message = `The output '${output}' would overwrite the input '${input.path}'`;
    throw new MetalKVError('ERR_INVALID_ARGUMENT', message);
  }
}

/** @internal A state reveals its prompt, so an output is no more readable than any input. */
export function modeFrom(inputs: InputFile[]): number {
  return inputs.reduce((mode, input) => mode & input.mode, 0o666) | 0o600;
}

/** One run from an input and its parent to an output. */
class Conversion {
  readonly input: FileSource;
  readonly parent: { id: bigint | undefined; source: FileSource };

  constructor(
    private readonly inputFile: InputFile,
    private readonly parentFile: InputFile,
    parentId: bigint | undefined,
    private readonly outputPath: string,
    private readonly options: FileOptions,
  ) {
    this.input = new FileSource(inputFile);
    this.parent = { id: parentId, source: new FileSource(parentFile) };
  }

  track(totalBytes: number): Advance {
    let done = 0;
    return (bytes) => this.options.onProgress?.((done += bytes) / totalBytes);
  }

  run<T>(steps: Steps<T>): Promise<T> {
    return runAsync(steps, this.options.signal);
  }

  async publish(write: (sink: Sink) => Steps<void>): Promise<void> {
    const mode = modeFrom([this.inputFile, this.parentFile]);
    await publishFile(
      this.outputPath,
      async (file) => {
        const sink = new FileSink(file);
        await this.run(write(sink));
        await sink.flush();
        // Inputs are read more than once, and a server may have saved over one in between.
        await this.inputFile.requireUnchanged();
        await this.parentFile.requireUnchanged();
        this.options.onProgress?.(1);
      },
      { mode, signal: this.options.signal },
    );
  }
}
