// The view of one profile: its flame graph and its top functions.

import * as format from "./format.js";
import { functionName, searchable, share } from "./table.js";
import { Tree } from "./tree.js";

/** @import { FunctionRow, Profile, View } from "./answers.js" */
/** @import { Field } from "./table.js" */

/**
 * @param {Profile} profile
 * @returns {View}
 */
export function profileView({ unit, samples, frames, functions, notes }) {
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
      style: "number",
      cell: (row) => (row.with_libraries > 0 ? share(row.with_libraries, total) : ""),
      order: ["own", (row) => row.with_libraries],
    },
    { heading: "Self", style: "number", cell: (row) => share(row.own, total), order: ["self", (row) => row.own] },
    { heading: "", style: "number faint", cell: (row) => format.weight(row.own, unit) },
    {
      heading: "Children",
      style: "number",
      cell: (row) => share(row.children, total),
      order: ["children", (row) => row.children],
    },
    { heading: "", style: "number faint", cell: (row) => format.weight(row.children, unit) },
    { heading: "Function", style: "wide", cell: functionName },
    { heading: "Binary", style: "short faint", cell: (row) => row.binary },
  ];
  if (total === 0) return { summary: "There are no stacks for this choice.", notes, graph: null, tables: () => [] };
  return {
    summary: format.weight(total, unit) + (samples > 0 ? ` in ${format.count(samples)} samples` : ""),
    notes,
    graph: { tree, describe },
    tables: () => searchable(fields, functions, "own"),
  };
}
