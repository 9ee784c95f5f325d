// The view of two ranges side by side. All its amounts are for each second, as the ranges may differ in length.

import { make } from "./dom.js";
import * as format from "./format.js";
import { functionName, searchable } from "./table.js";
import { Tree } from "./tree.js";

/** @import { Change, Comparison, View } from "./answers.js" */
/** @import { Field } from "./table.js" */
/** @typedef {Comparison["rows"][number] & { name: string }} Row */

const LEGEND =
  "A frame is as wide as both times together. It is red if it grew since the baseline, and blue if it shrank.";

/** @param {Change} change */
function marked({ before, after, exceeds_noise }) {
  const style = !exceeds_noise ? "faint" : after > before ? "worse" : "better";
  return make("span", style, format.change(before, after), exceeds_noise ? " *" : "");
}

/** @param {Comparison} comparison */
function verdict({ noise, tests, total, rows }) {
  if (noise === "unknown") return "This type has no sample counts, so changes are not tested against noise.";
  const isAny = total.exceeds_noise || rows.some((row) => row.children.exceeds_noise || row.self.exceeds_noise);
  const start = isAny ? "A change with * exceeds" : "No change exceeds";
  return `${start} sampling noise (p < 0.01, corrected for ${format.count(tests)} tests).`;
}

/**
 * @param {Comparison} comparison
 * @returns {View & { summary: string }}
 */
export function comparisonView(comparison) {
  const { unit, total, frames, seconds, more, notes } = comparison;
  const [before, after] = frames.weights.map((its, side) => Float64Array.from(its, (it) => it / seconds[side]));
  const width = before.map((its, node) => its + after[node]);
  const rate = (/** @type {number} */ amount) => `${format.weight(amount, unit)}/s`;
  /** @type {(from: number, to: number) => string} */
  const step = (from, to) => `${rate(from)} → ${rate(to)}, ${format.change(from, to)}`;
  /** @type {(heading: string, part: "self" | "children") => Field<Row>[]} */
  const columns = (heading, part) => [
    { heading: `${heading} before`, style: "number faint", cell: (row) => rate(row[part].before) },
    { heading: "After", style: "number", cell: (row) => rate(row[part].after) },
    {
      heading: "Change",
      style: "number",
      cell: (row) => marked(row[part]),
      order: [part, (row) => Math.abs(row[part].after - row[part].before)],
    },
  ];
  const fields = [...columns("Self", "self"), ...columns("Children", "children")];
  fields.push({ heading: "Function", style: "wide", cell: functionName });
  const rows = comparison.rows.map((row) => ({ ...row, name: row.function }));
  return {
    summary: `${step(total.before, total.after)}${total.exceeds_noise ? " *" : ""}. ${verdict(comparison)}`,
    lead: () => [make("p", "faint", LEGEND)],
    notes,
    graph: {
      tree: new Tree(frames, width),
      describe: (node) => step(before[node], after[node]),
      growth: (node) => (after[node] - before[node]) / width[node],
    },
    tables: () => searchable(fields, { rows, more }, { terms: (row) => [row.name] }),
  };
}
