// The view of system calls and their latency.

import { make } from "./dom.js";
import * as format from "./format.js";
import { update } from "./state.js";
import { searchable } from "./table.js";

/** @import { SyscallRow, Syscalls, View } from "./answers.js" */
/** @import { Field } from "./table.js" */

/** The first column starts at this power of two seconds, and the outer two hold all beyond. */
const FIRST_POWER = -20;

/** @param {SyscallRow} row */
function histogram({ columns }) {
  const most = Math.max(...columns);
  const edge = (/** @type {number} */ at) => format.weight(2 ** (FIRST_POWER + at) * 1e9);
  const bars = columns.map((calls, at) => {
    const bar = make("span");
    const range =
      at === 0
        ? `up to ${edge(1)}`
        : at === columns.length - 1
          ? `over ${edge(at)}`
          : `from ${edge(at)} to ${edge(at + 1)}`;
    // One slow call among a million must still show.
    bar.style.height = calls > 0 ? `max(2px, ${(100 * calls) / most}%)` : "0";
    bar.title = `${format.count(calls)} ${range}`;
    return bar;
  });
  return make("span", "histogram", ...bars);
}

/** @param {SyscallRow} row */
const errnosOf = ({ errnos }) => errnos.split(", ").filter(Boolean);

/** Each errno stays on one line with its count. */
function errnoList(/** @type {SyscallRow} */ row) {
  return make("span", "", ...errnosOf(row).flatMap((text, nth) => [nth > 0 ? ", " : "", make("span", "errno", text)]));
}

/** @param {SyscallRow} row */
function callName({ name }) {
  const button = Object.assign(make("button", "function", name), { value: name });
  button.title = "Show the slowest of these calls, with their stacks";
  button.onclick = () => update({ type: "tail", search: `"${name}"`, sort: "" });
  return button;
}

/**
 * @param {Syscalls} syscalls
 * @returns {View}
 */
export function syscallsView(syscalls) {
  /** @type {(heading: string, value: (row: SyscallRow) => number, write: (value: number) => string) => Field<SyscallRow>} */
  const figure = (heading, value, write) => ({
    heading,
    style: "number",
    cell: (row) => write(value(row)),
    order: [heading.toLowerCase(), value],
  });
  /** @type {(heading: string, count: (row: SyscallRow) => number) => Field<SyscallRow>[]} */
  const ifAny = (heading, count) => (syscalls.rows.some(count) ? [figure(heading, count, format.count)] : []);
  /** @type {(at: 0 | 1) => Field<SyscallRow>[]} */
  const margin = (at) =>
    syscalls.rows.some((row) => row.margins[at])
      ? [{ heading: "±", style: "number", cell: (row) => row.margins[at] }]
      : [];
  /** @type {Field<SyscallRow>[]} */
  const fields = [
    { heading: "Service", style: "short", cell: (row) => make("span", "", row.workload) },
    { heading: "Call", style: "", cell: callName },
    figure("Calls", (row) => row.calls, format.count),
    ...margin(0),
    figure("Errors", (row) => row.errors, format.count),
    { heading: "Errno", style: "errnos", cell: errnoList },
    ...ifAny("No result", (row) => row.no_result),
    ...ifAny("Untimed", (row) => row.untimed),
    { ...figure("Total", (row) => row.nanos, format.weight), cell: (row) => row.total },
    ...margin(1),
    { heading: "p50", style: "number", cell: (row) => row.p50 },
    { heading: "p99", style: "number", cell: (row) => row.p99 },
    {
      heading: make("span", "scale", ...["1 µs", "1 ms", "1 s"].map((text) => make("span", "", text))),
      style: "minor",
      cell: histogram,
    },
  ];
  /** @param {SyscallRow} row */
  const terms = (row) => [row.name, row.workload, ...errnosOf(row).map((it) => it.split(" ")[0])];
  if (syscalls.rows.length === 0) return { summary: "This selection has no system calls.", notes: syscalls.notes };
  return {
    summary: `${format.count(syscalls.calls)} calls in ${format.weight(syscalls.nanos)}`,
    notes: syscalls.notes,
    tables: () => searchable(fields, syscalls, { terms, order: "total" }),
  };
}
