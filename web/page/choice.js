// The state, as far as the source allows it.

import { ignore, state } from "./state.js";
import { readRange, readTime } from "./times.js";
import { hasStacks, hidesIdle } from "./types.js";

/** @import { Range, Source } from "./answers.js" */

/**
 * @typedef {object} Choice A setting is null where its checkbox isn't shown, and then has no effect.
 * @property {Source} source
 * @property {string} tab
 * @property {string} type
 * @property {boolean | null} idle
 * @property {boolean | null} own
 * @property {Range | null} shown By the timeline.
 * @property {Range | null} range The selection, or else all that is shown.
 * @property {Range | null} baseline
 */

/** @param {Source} source */
export function tabsOf({ has_times, status }) {
  return ["profile", ...(has_times ? ["compare"] : []), ...(status ? ["status"] : [])];
}

/**
 * @param {Range} span Of all the data.
 * @param {Range | null} selection
 * @returns {Range}
 */
function shownOf(span, selection) {
  let [end, length] = [readTime(state.end) ?? span.end, Math.round(Number(state.last) * 1000)];
  // A selection stays in sight while the newest data moves on.
  if (selection && (selection.start < end - length || selection.end > end)) {
    length = Math.max(length, selection.end - selection.start);
    end = Math.max(selection.end, Math.min(span.end, Math.round((selection.start + selection.end + length) / 2)));
  }
  return { start: Math.max(end - length, span.start < end ? span.start : 1), end };
}

/**
 * @param {Source} source
 * @returns {Choice}
 */
export function choose(source) {
  const { types, usual_type, span } = source;
  if (!tabsOf(source).includes(state.tab)) ignore("tab", "there is no such tab here");
  if (state.type && types.length > 0 && !types.includes(state.type)) ignore("type", "no such profile was recorded");
  const type = state.type || (types.find((it) => it === usual_type) ?? types[0] ?? "cpu");
  const [selection, baseline] = [state.range, state.baseline].map((text) => span && readRange(text));
  const [shown, hasProfile] = [span && shownOf(span, selection), state.tab !== "status"];
  return {
    source,
    tab: state.tab,
    type,
    idle: hasProfile && hidesIdle(type) ? Boolean(state.idle) : null,
    own: hasProfile && hasStacks(type) ? Boolean(state.own) : null,
    shown,
    range: selection ?? shown,
    baseline,
  };
}
