// The types of profile: their names, and what each measures.

/** @type {Map<string, [name: string, meaning: string]>} In the order of their buttons. */
const TYPES = new Map([
  ["cpu", ["CPU", "Where threads ran on a CPU"]],
  ["offcpu", ["Off-CPU", "Where threads were blocked or waited for a CPU, and why"]],
  ["wall", ["Wall", "All the time of threads: on CPU and off it, idle waits included"]],
  ["wakeups", ["Wakeups", "Which thread waited, and which one woke it up"]],
  ["tail", ["Slowest", "The slowest single waits and system calls"]],
  ["syscalls", ["System calls", "The count, errors and latency of each system call"]],
  ["tasks", ["Tasks", "Where goroutines and asyncio tasks waited"]],
  ["heap", ["Heap", "Live heap objects at the end of the selected time, by where they were allocated"]],
  ["alloc", ["Allocated", "All bytes that were allocated, also those that are free again"]],
  ["growth", ["Growth", "The stacks that made resident memory grow"]],
  ["resident", ["Resident", "Resident memory at the end of the selected time"]],
  ["foreign", ["Stacks", "The stacks of another profiler's file"]],
]);
const ORDER = [...TYPES.keys()];

/** @param {string} type */
export const nameOf = (type) => TYPES.get(type)?.[0] ?? type;

/** @param {string} type */
export const meaningOf = (type) => TYPES.get(type)?.[1] ?? `Samples of the event ${type}`;

/** @param {string[]} types */
export const inOrder = (types) => [...new Set([...ORDER.filter((type) => types.includes(type)), ...types])];

/** Whether idle waits are left out of it unless they are asked for. */
export const hidesIdle = (/** @type {string} */ type) => ["offcpu", "wakeups", "tasks"].includes(type);

/** @param {string} type */
export const hasStacks = (type) => !["syscalls", "resident"].includes(type);
