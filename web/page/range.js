// The controls of time: typed times, the timeline's length, zooming, and the baseline.

import { age, serverNow } from "./age.js";
import { byId, onKeys, typed } from "./dom.js";
import * as format from "./format.js";
import { state, update } from "./state.js";
import { readTimeAgo, readTypedTime, writeRange, writeTime } from "./times.js";

/** @import { Range } from "./answers.js" */
/** @import { Choice } from "./choice.js" */

const LENGTHS = [60, 300, 900, 3600, 21600, 86400];
const HOW_TO_TYPE = "Type a time in UTC, such as 14:05, 2026-01-31 14:05:30, -5m or now.";

const last = typed("last", HTMLSelectElement);
const boxes = ["from", "to"].map((id) => typed(id, HTMLInputElement));

/** @type {Choice | null} */
let choice = null;
/** What the boxes hold until someone types. */
let written = ["", ""];

/** @param {Range | null} range */
function fillBoxes(range) {
  written = range ? [range.start, range.end].map((time) => `${format.day(time)} ${format.clock(time)}`) : ["", ""];
  boxes.forEach((box, at) => (box.value = written[at]));
  byId("time-problem").textContent = "";
}

const isEdited = () => boxes.some((box, at) => box.value !== written[at]);

function showLengths() {
  const lengths = [...new Set([...LENGTHS, ...(state.end ? [] : [Number(state.last)])])].sort((a, b) => a - b);
  const options = lengths.map((seconds) => new Option(`Last ${format.duration(seconds)}`, String(seconds)));
  const isFixed = Boolean(state.end || state.range);
  last.replaceChildren(...(isFixed ? [new Option("Fixed time", "")] : []), ...options);
  last.value = isFixed ? "" : String(Number(state.last));
}

/** @param {Choice} its */
export function showRange(its) {
  const { source, shown, range } = (choice = its);
  byId("history").hidden = last.hidden = byId("refresh").hidden = !source.has_times;
  showLengths();
  // What is being typed stays.
  if (!isEdited() || !byId("times").contains(document.activeElement)) fillBoxes(range);
  byId("range").replaceChildren(
    ...(range ? [`UTC: ${format.duration((range.end - range.start) / 1000)}, ending `, age(range.end)] : []),
  );
  for (const id of ["narrow", "clear"]) typed(id, HTMLButtonElement).disabled = !state.range;
  typed("widen", HTMLButtonElement).disabled =
    !shown || !source.span || (!state.end && shown.start <= source.span.start && shown.end >= source.span.end);
  typed("mark", HTMLButtonElement).disabled = !shown;
  byId("mark").textContent = state.baseline && !state.range ? "Drop baseline" : "Use as baseline";
}

/** @param {Range} range */
const fillWith = ({ start, end }) => update({ last: String((end - start) / 1000), end: writeTime(end), range: "" });

function applyTyped() {
  if (!choice?.range || !isEdited()) return;
  const [texts, before] = [boxes.map((box) => box.value.trim()), [choice.range.start, choice.range.end]];
  const [start, end] = texts.map((text, at) =>
    text === written[at] ? before[at] : readTypedTime(text, serverNow(), format.day(before[at])),
  );
  const followsNow = texts[1] === "now" || (texts[1] === written[1] && !state.end && !state.range);
  const length = followsNow && readTimeAgo(texts[0]);
  if (start === null || end === null) {
    byId("time-problem").textContent = `"${texts[start === null ? 0 : 1]}" is not a time. ${HOW_TO_TYPE}`;
  } else if (start >= end && !length) {
    byId("time-problem").textContent = "The start must be earlier than the end.";
  } else {
    fillBoxes({ start, end });
    if (length) update({ last: String(length / 1000), end: "", range: "" });
    else fillWith({ start, end });
  }
}

/** Goes to the next usual length, around the same middle. Once that reaches the newest data, it follows that again. */
function zoomOut() {
  if (!choice?.shown || !choice.source.span) return;
  const { start, end } = choice.shown;
  const seconds = LENGTHS.find((it) => it * 1000 >= 1.5 * (end - start)) ?? Math.round((end - start) / 500);
  const nextEnd = Math.round(Math.max((start + end) / 2 + 500 * seconds, choice.source.span.start + 1000 * seconds));
  update({ last: String(seconds), end: nextEnd < choice.source.span.end ? writeTime(nextEnd) : "" });
}

onKeys(byId("times"), { Enter: applyTyped, Escape: () => fillBoxes(choice?.range ?? null) });
byId("times").addEventListener("focusout", ({ relatedTarget }) => {
  if (!boxes.some((box) => box === relatedTarget)) applyTyped();
});
last.onchange = () => update({ last: last.value, end: "", range: "" });
byId("clear").onclick = () => update({ range: "" });
byId("narrow").onclick = () => choice?.range && fillWith(choice.range);
byId("widen").onclick = zoomOut;
byId("mark").onclick = () => {
  if (state.baseline && !state.range) update({ baseline: "" });
  else if (choice?.range) update({ baseline: writeRange(choice.range) });
};
