// The view of the slowest waits and system calls: a row for each event, which opens to its stack.

import { make } from "./dom.js";
import * as format from "./format.js";
import { searchable } from "./table.js";

/** @import { Event, Slowest, View } from "./answers.js" */
/** @import { Field } from "./table.js" */

const SCOPE =
  "The agent keeps the slowest few of each service, wait reason and system call, and no idle waits. A call that blocked may also be listed as a wait.";

/** Such as `connect() failed with ECONNREFUSED`, or `wait: lock`. */
function what(/** @type {Event} */ { labels }) {
  if (!labels.syscall) return `wait: ${labels.reason ?? "unknown"}`;
  return `${labels.syscall}()${labels.errno ? ` failed with ${labels.errno}` : labels.result ? ", result unknown" : ""}`;
}

/**
 * @param {Slowest} slowest
 * @returns {View}
 */
export function slowestView(slowest) {
  const { frames, rows, more, notes } = slowest;
  /** @type {Set<Event>} They stay open while the search or the order changes. */
  const open = new Set();
  /** @param {number} at */
  const line = (at) => [make("code", "", frames[at].name), make("span", "faint", ` ${frames[at].place}`)];
  /** @param {Event} event */
  const stack = (event) => {
    const { trace_id, span_id } = event.labels;
    const lines = event.stack.map((at) =>
      make("li", "", make("code", "faint", frames[at].is_kernel ? "[k] " : "[.] "), ...line(at)),
    );
    return [make("ol", "stack", ...lines), make("p", "faint", trace_id ? `trace ${trace_id}, span ${span_id}` : "")];
  };
  /** @param {Event} event */
  const place = (event) => {
    if (event.function === null) return "No stack";
    const details = make("details", "", make("summary", "", ...line(event.function)));
    details.ontoggle = () => {
      if (details.open && details.children.length === 1) details.append(...stack(event));
      if (details.open) open.add(event);
      else open.delete(event);
    };
    details.open = open.has(event);
    return details;
  };
  /** @param {Event} event */
  const owner = ({ labels }) => {
    const thread = [labels.thread_name, labels.thread_id].filter(Boolean).join(" ");
    return make("span", "", labels.service_name ?? "", make("small", "faint", thread));
  };
  /** @type {Field<Event>[]} */
  const fields = [
    { heading: "Duration", style: "number", cell: (it) => format.weight(it.nanos), order: ["time", (it) => it.nanos] },
    {
      heading: "Start (UTC)",
      style: "",
      cell: ({ start }) =>
        start === null ? "" : make("span", "", format.exactClock(start), make("small", "faint", format.day(start))),
      order: ["start", (it) => it.start ?? 0],
    },
    {
      heading: "Event",
      style: "short",
      cell: (it) => make("span", "", what(it), make("small", "faint", it.labels.subject ?? "")),
    },
    { heading: "Service and thread", style: "short", cell: owner },
    { heading: "Function (click for the stack)", style: "wide", cell: place },
  ];
  /** @param {Event} event */
  const terms = (event) => [...Object.values(event.labels), ...event.stack.map((at) => frames[at].name)];
  if (rows.length === 0) return { summary: "There were no slow waits or system calls in this selection.", notes };
  return {
    summary: `${format.count(rows.length + more)} events. ${SCOPE}`,
    notes,
    tables: () => searchable(fields, slowest, { terms, order: "time" }),
  };
}
