// The shapes of the server's answers. Only the type checker reads this file.

/** @typedef {{ start: number, end: number }} Range In Unix milliseconds. */

/**
 * @typedef {object} Source
 * @property {string} title
 * @property {boolean} is_live
 * @property {boolean} has_times
 * @property {Range | null} span
 * @property {string[]} types
 * @property {string | null} usual_type
 * @property {Record<string, unknown> | null} status
 * @property {string | null} problem
 */

/**
 * @typedef {object} Threads How many were in each state, on average.
 * @property {number} running
 * @property {number} stolen
 * @property {{ queued: number, blocked: number, idle: number } | null} waits
 */

/** @typedef {Range & { threads: Threads }} Column */

/**
 * @typedef {object} Timeline
 * @property {Column[]} columns
 * @property {Threads | null} all
 * @property {{ name: string, threads: Threads }[]} services
 * @property {number} more_services
 * @property {{ time: number, service: string }[]} oom_kills
 * @property {string[]} notes
 */

/**
 * @typedef {object} Frames Each node comes before its children.
 * @property {string[]} names
 * @property {number[]} kinds For each name.
 * @property {number[]} name For each node, an index of `names`.
 * @property {number[]} depth
 * @property {number[][]} weights For each profile, each node's weight with its children.
 */

/** @typedef {{ service: string, reason: string, function: string | null, text: string }} Finding */

/** @typedef {{ findings: Finding[], healthy: string[], notes: string[] }} Findings */

/**
 * @typedef {object} FunctionRow
 * @property {string} name
 * @property {string} binary
 * @property {boolean} is_kernel
 * @property {number} with_libraries Of a function of the program's own: Self, with the library code that it calls.
 * @property {number} own
 * @property {number} children
 */

/**
 * @typedef {object} Profile
 * @property {string} unit
 * @property {number} samples
 * @property {Frames} frames
 * @property {{ rows: FunctionRow[], more: number }} functions
 * @property {string[]} notes
 */

/**
 * @typedef {object} SyscallRow
 * @property {string} workload
 * @property {string} name
 * @property {number} calls
 * @property {number} errors
 * @property {number} no_result
 * @property {number} untimed
 * @property {string} total
 * @property {[string, string]} margins Of the count and of the time
 * @property {number} nanos
 * @property {string} p50
 * @property {string} p99
 * @property {number[]} columns The calls of each power of two.
 * @property {string} errnos
 */

/** @typedef {{ calls: number, nanos: number, rows: SyscallRow[], more: number, notes: string[] }} Syscalls */

/** @typedef {{ before: number, after: number, exceeds_noise: boolean }} Change For each second. */

/**
 * @typedef {object} Comparison
 * @property {string} unit
 * @property {"sampling" | "spread" | "unknown"} noise
 * @property {number} tests
 * @property {Change} total
 * @property {{ function: string, is_kernel: boolean, children: Change, self: Change }[]} rows
 * @property {number} more
 * @property {number[]} seconds
 * @property {Frames} frames
 * @property {string[]} notes
 */

/**
 * @typedef {object} View What a tab makes of its answer.
 * @property {string} summary
 * @property {string[]} notes
 * @property {import("./flame.js").Graph | null} graph
 * @property {() => (Node | string)[]} tables As the search and the order are now.
 */

export {};
