// The view of one profile: its flame graph and its top functions.

import { make } from "./dom.js";
import * as format from "./format.js";
import { functionName, searchable, share } from "./table.js";
import { Tree } from "./tree.js";
import { pairTable, reasonButtons } from "./waits.js";

/** @import { FunctionRow, Profile, View } from "./answers.js" */
/** @import { Field } from "./table.js" */

/**
 * @param {Profile} profile
 * @returns {View}
 */
export function profileView({ unit, samples, hidden_idle: hiddenIdle, reasons, pairs, frames, functions, notes }) {
  const [weights] = frames.weights;
  const [total, tree] = [weights[0], new Tree(frames, weights)];
  const amount = (/** @type {number} */ part) => `${format.weight(part, unit)} (${format.percent(part, total)})`;
  /** @param {number} node */
  const describe = (node) => {
    const own = tree.children(node).reduce((rest, child) => rest - weights[child], weights[node]);
    return `${amount(weights[node])}, self ${amount(Math.max(0, own))}`;
  };
  /** @type {Field<FunctionRow>[]} */
  const fields = [
    {
      heading: "Own code",
      title: "In this function of yours, with the library, runtime and kernel code that it calls",
      style: "number",
      cell: (row) => (row.with_libraries > 0 ? share(row.with_libraries, total) : ""),
      order: ["own", (row) => row.with_libraries],
    },
    {
      heading: "Self",
      title: "In this function itself",
      style: "number",
      cell: (row) => share(row.own, total),
      order: ["self", (row) => row.own],
    },
    { heading: "", style: "number faint minor", cell: (row) => format.weight(row.own, unit) },
    {
      heading: "Children",
      title: "In this function and all that it calls",
      style: "number",
      cell: (row) => share(row.children, total),
      order: ["children", (row) => row.children],
    },
    { heading: "", style: "number faint minor", cell: (row) => format.weight(row.children, unit) },
    { heading: "Function", style: "wide", cell: functionName },
    { heading: "Binary", style: "short faint minor", cell: (row) => make("span", "", row.binary) },
  ];
  if (functions.rows.some((row) => row.reason))
    fields.splice(-2, 0, { heading: "Reason", style: "", cell: (row) => row.reason ?? "" });
  if (total === 0) {
    const summary =
      hiddenIdle > 0
        ? "All waits in this selection were idle. Tick Idle waits to see them."
        : "This selection has no stacks of this type.";
    return { summary, notes, hiddenIdle };
  }
  /** @param {FunctionRow} row */
  const terms = ({ name, reason }) => (reason ? [name, `[${reason === "cpu" ? "on CPU" : reason}]`] : [name]);
  return {
    summary: format.weight(total, unit) + (samples > 0 ? ` in ${format.count(samples)} samples` : ""),
    notes,
    hiddenIdle,
    lead: () => (pairs ? pairTable(pairs, total) : reasonButtons(reasons, total)),
    graph: { tree, describe },
    // Once stacks are folded, Own code is the same as Self.
    tables: (isFolded) =>
      searchable(fields.slice(isFolded ? 1 : 0), functions, { terms, order: isFolded ? "self" : "own" }),
  };
}
