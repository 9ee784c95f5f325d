// What stands above a graph of waits: the time of each reason, or the pairs of waiter and waker.

import { make } from "./dom.js";
import * as format from "./format.js";
import { state } from "./state.js";
import { functionName, searchButton, searchable, share } from "./table.js";

/** @import { Pair, Party, Profile } from "./answers.js" */
/** @import { Field } from "./table.js" */

/** More would push the graph out of sight. */
const FIRST_PAIRS = 8;
/** Rarer reasons get no button. The table still has them. */
const LEAST_SHARE = 0.001;

/**
 * A button marks its reason's frames in the graph.
 * @param {Profile["reasons"]} reasons
 * @param {number} total
 */
export function reasonButtons(reasons, total) {
  const buttons = reasons
    .filter(([, nanos]) => nanos >= LEAST_SHARE * total)
    .map(([reason, nanos]) => {
      const amount = make("span", "faint", ` ${format.percent(nanos, total)} · ${format.weight(nanos)}`);
      const button = searchButton(`[${reason}]`, reason, amount);
      button.ariaPressed = String(state.search === `"[${reason}]"`);
      return button;
    });
  return buttons.length > 0 ? [make("div", "reasons", make("span", "faint", "Reasons"), ...buttons)] : [];
}

/** @param {Party} party */
function describe({ name, functions }) {
  const [inner, caller] = functions.map((it) => functionName({ name: it }));
  const place = [...(inner ? [" in ", inner] : []), ...(caller ? [make("span", "faint", " from ", caller)] : [])];
  return make("span", "", make("strong", "", name), ...place);
}

/**
 * @param {NonNullable<Profile["pairs"]>} pairs
 * @param {number} total
 */
export function pairTable(pairs, total) {
  /** @type {Field<Pair>[]} */
  const fields = [
    { heading: "Share", style: "number", cell: (pair) => share(pair.nanos, total) },
    { heading: "Waited", style: "number faint", cell: (pair) => format.weight(pair.nanos) },
    { heading: "Reason", style: "", cell: (pair) => pair.reason },
    { heading: "Waiter", style: "half", cell: (pair) => describe(pair.waiter) },
    { heading: "Woken by", style: "half", cell: (pair) => describe(pair.waker) },
  ];
  /** @param {Pair} pair */
  const terms = ({ reason, waiter, waker }) => [
    `[${reason}]`,
    ...[waiter, waker].flatMap(({ name, functions }) => [name, ...functions]),
  ];
  return searchable(fields, pairs, { terms, most: FIRST_PAIRS });
}
