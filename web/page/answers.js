// The shapes of the server's answers. Only the type checker reads this file.

/** @typedef {{ start: number, end: number }} Range In Unix milliseconds. */

/**
 * @typedef {object} Source
 * @property {string} title
 * @property {boolean} is_live
 * @property {number} now By the server's clock.
 * @property {boolean} has_times
 * @property {Range | null} span
 * @property {string[]} types
 * @property {string | null} usual_type
 * @property {Record<string, unknown> | null} status
 * @property {Loss[]} losses Those that the status counts.
 * @property {string | null} problem
 */

/** @typedef {{ name: string, state: string, reason: string, cure?: string }} Part A signal, feature or exporter. */

/** @typedef {{ cause: string, weight: "serious" | "minor" | "negligible", text: string }} Loss */

/** @typedef {Record<string, string[]>} Labels The values of each. */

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

/**
 * @typedef {object} Finding
 * @property {string} service
 * @property {string} text
 * @property {string} type The profile that has its evidence.
 * @property {string | null} subject The function or the errno to look for there.
 * @property {boolean} needs_idle
 */

/** @typedef {{ findings: Finding[], healthy: string[], notes: string[] }} Findings */

/**
 * @typedef {object} FunctionRow
 * @property {string} name
 * @property {string} binary
 * @property {boolean} is_kernel
 * @property {string | null} reason
 * @property {number} with_libraries Of a function of the program's own: Self, with the library code that it calls.
 * @property {number} own
 * @property {number} children
 */

/** @typedef {{ name: string, functions: string[] }} Party Its own functions come innermost first. */

/** @typedef {{ reason: string, waiter: Party, waker: Party, nanos: number }} Pair */

/**
 * @typedef {object} Event One slow wait or system call.
 * @property {number} nanos
 * @property {number | null} start
 * @property {Record<string, string>} labels
 * @property {number[]} stack Indices of the frames, innermost first.
 * @property {number | null} function The innermost frame of the user's own.
 */

/**
 * @typedef {object} Slowest
 * @property {boolean} has_data
 * @property {Event[]} rows
 * @property {number} more
 * @property {{ name: string, place: string, is_kernel: boolean }[]} frames
 * @property {string[]} notes
 */

/**
 * @typedef {object} Profile
 * @property {boolean} has_data
 * @property {number} hidden_idle
 * @property {[string, number][]} reasons
 * @property {{ rows: Pair[], more: number } | null} pairs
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

/**
 * @typedef {object} Syscalls
 * @property {boolean} has_data
 * @property {number} calls
 * @property {number} nanos
 * @property {SyscallRow[]} rows
 * @property {number} more
 * @property {string[]} notes
 */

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
 * @property {Node | string} summary
 * @property {string[]} [notes]
 * @property {number} [hiddenIdle] The nanoseconds of the idle waits that are left out.
 * @property {() => (Node | string)[]} [lead] What stands above the graph.
 * @property {import("./flame.js").Graph} [graph]
 * @property {(isFolded: boolean) => (Node | string)[]} [tables] As the search and the order are now.
 */

export {};
