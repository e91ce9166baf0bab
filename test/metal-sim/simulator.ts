// The types of the `simulator` export of an addon that was built against the simulator.

/** All of these hold for the whole process, workers included. */
export interface Settings {
  /**
   * 'paravirtual' poses as the device of GitHub's macOS runners: family Apple5, 5 GB, and no matrices.
   * 'standard' undoes all settings before it, those of METAL_SIM too.
   */
  profile: 'paravirtual' | 'standard';
  name: string;
  maxBufferLength: number;
  /** Allocating past it succeeds. A command buffer then fails for lack of memory. */
  recommendedMaxWorkingSetSize: number;
  /** Bytes of the rest of the process, such as an engine's weights, in `currentAllocatedSize`. */
  allocatedByOthers: number;
  /** The major version that `__builtin_available` sees. Residency sets need 15, the default. */
  macOS: number;
  /** The newest of Apple's families that the GPU is of. Residency sets need 6. The default is 7. */
  gpuFamily: number;
  hasUnifiedMemory: boolean;
  /** `maxTotalThreadsPerThreadgroup` of the pipelines that are made from now on. */
  maxThreadsPerPipeline: number;
  /** Their `threadExecutionWidth`, which is also how they run. */
  simdWidth: 8 | 16 | 32 | 64;
  /** Lanes are not in the order of their positions, in threadgroups whose size 16 divides. */
  scatteredLanes: boolean;
  /**
   * SIMD-group matrices. If `absent`, as with any `simdWidth` but 32, a kernel that has them gets no
   * pipeline. If `wrong`, products lack a term. If `reordered`, all is right but that lanes hold other
   * elements than on Apple's GPUs, which the language allows.
   */
  matrices: 'right' | 'absent' | 'wrong' | 'reordered';

  /** The watchdog ends a command buffer after this many multiply-adds, in matrices or not: 2^36. */
  watchdogMultiplyAdds: number;
  /** Or after it has read and written this many bytes of device memory: 2^36. */
  watchdogBytes: number;
  /** Which of Metal's two errors it gives. */
  watchdogError: 'interactivity' | 'timeout';
  /** How long the host may take to bring about the signal that awaited work needs: 5,000. */
  eventTimeoutMs: number;
  /** How long making a pipeline takes. */
  pipelineMs: number;

  /** Runs work on a background thread once it is committed, and not only when it is waited for. */
  eager: boolean;
  /** Records the loads of the dispatches that run from now on. */
  trace: boolean;
  /** Does not print violations. */
  quiet: boolean;

  /** `MTLCreateSystemDefaultDevice` gives nil, but `MTLCopyAllDevices` has the device. */
  noDefaultDevice: boolean;
  noDevice: boolean;
  /** Compiling a library fails with this message. */
  compileError: string;
  /** Making a pipeline fails with this message. */
  pipelineError: string;
  /** The pipelines that `pipelineError` is for: a regular expression for their labels, or '*'. */
  failingKernel: string;
  /** Pipelines that this chooses, in the same way, get one bit wrong in each store to device memory. */
  wrongKernel: string;
  /** Each SIMD-group function returns its own operand. */
  brokenSimd: boolean;
  /** The nth command buffer to be committed from now on fails, and none of its work runs. */
  failCommandBuffer: number;
  /** The nth buffer to be allocated from now on is nil. */
  failAllocation: number;
  /** This call returns nil every time. */
  nilFrom:
    | ''
    | 'newBuffer'
    | 'newCommandQueue'
    | 'newSharedEvent'
    | 'newResidencySet'
    | 'commandBuffer'
    | 'computeCommandEncoder'
    | 'blitCommandEncoder';
}

/** What the GPU did. Arithmetic and bytes are summed over the threads. */
export interface Work {
  /** Multiplications of floats outside matrices, with an addition or without. */
  multiplyAdds: number;
  /** 512 for each product of two matrices. */
  matrixMultiplyAdds: number;
  /**
   * Operations on 64-bit integers as the source has them, before a compiler moves or drops any. An
   * offset to a pointer is one only if the offset has 64 bits.
   */
  wideOperations: number;
  /** In the device address space, and by blits. */
  deviceBytesRead: number;
  deviceBytesWritten: number;
  threadgroupBytesRead: number;
  threadgroupBytesWritten: number;
  /** Each counts once for the threadgroup that passes it. */
  barriers: number;
  /** These count once for the SIMD group. The functions are shuffles and reductions. */
  simdBarriers: number;
  simdFunctions: number;
}

export interface KernelCounters {
  dispatches: number;
  threadgroups: number;
  simdgroups: number;
  /** The most bytes of threadgroup memory that a dispatch had. */
  threadgroupMemory: number;
  work: Work;
  /** The most of each count in any one threadgroup. */
  peakThreadgroup: Work;
}

/** Dispatches and blits count when they are encoded, and their work when it has run. */
export interface Counters {
  commandBuffers: number;
  commits: number;
  /** Calls of `waitUntilCompleted`. */
  waits: number;
  /** How often the host stopped for the GPU: waits with no commit between them count as one. */
  roundTrips: number;
  dispatches: number;
  blits: number;
  libraries: number;
  pipelines: number;
  /** Those pipelines. A label is the kernel and its function constants: `attend kHeads=4`. */
  built: { label: string; onJsThread: boolean }[];
  buffersAllocated: number;
  residencyCommits: number;
  work: Work;
  /** The most of each count in any one command buffer. */
  peakCommandBuffer: Work;
  kernels: Record<string, KernelCounters>;
}

/**
 * What one dispatch loaded from one buffer in the device address space. A SIMD load is the lanes of
 * one SIMD group passing one load in the code for the nth time.
 */
export interface Loads {
  kernel: string;
  /** The kernel's arguments that the buffer was bound to. */
  arguments: string[];
  threadgroups: number;
  /** Summed over the SIMD loads. A byte that several lanes of one of them load counts once. */
  bytes: number;
  /** Equal to `bytes` if no byte was loaded twice. */
  distinctBytes: number;
  laneLoads: number;
  simdLoads: number;
  /** Those whose lanes cover one range with no gap. */
  contiguousSimdLoads: number;
  /** Gapless ranges, summed over the SIMD loads. */
  runs: number;
  /** `bytes`, by how many bytes a lane loaded at once. */
  bytesByWidth: Record<number, number>;
  /** Four numbers for each offset and width that was loaded. `loadsWithin` reads them. */
  spots: Float64Array;
}

/** Sums the loads that start at the offsets of their buffer that `includes` accepts. */
export function loadsWithin(trace: Loads[], includes: (offset: number) => boolean) {
  const sum = { laneLoads: 0, laneBytes: 0, bytes: 0 };
  for (const { spots } of trace) {
    for (let i = 0; i < spots.length; i += 4) {
      const [offset, width, laneLoads, simdLoads] = spots.subarray(i, i + 4);
      if (!includes(offset)) continue;
      sum.laneLoads += laneLoads;
      sum.laneBytes += laneLoads * width;
      sum.bytes += simdLoads * width;
    }
  }
  return sum;
}

export interface Simulator {
  /** Changes the settings that are given. */
  configure(settings: Partial<Settings>): void;
  /** Restores the default settings, and clears the counters and the trace. */
  reset(): void;
  counters(): Counters;
  resetCounters(): void;
  /** What has not been freed. Bytes are resident if a set that is requested or on a queue has them. */
  live(): { buffers: number; bytes: number; residentBytes: number; objects: number };
  /** What real Metal would have refused or left undefined, since the last call. */
  violations(): string[];
  /** The loads that were recorded since the last call. */
  trace(): Loads[];
  /** Runs all committed work that does not wait for an event. */
  drain(): void;
}
