// How old the data is, by the server's clock. The labels count on by themselves, with no request.

import { make } from "./dom.js";
import { duration } from "./format.js";

/** A running agent has newer data than this, unless its interval is unusually long. */
const STALE_SECONDS = 60;

let [offset, isLive] = [0, false];

/** @param {import("./answers.js").Source} source One that has just arrived. */
export function setClock(source) {
  [offset, isLive] = [source.now - Date.now(), source.is_live];
}

export const serverNow = () => Date.now() + offset;

/** @param {HTMLTimeElement} label */
function tick(label) {
  const seconds = Math.round((serverNow() - Date.parse(label.dateTime)) / 1000);
  label.textContent = seconds < -1 ? `in ${duration(-seconds)}` : `${duration(Math.max(0, seconds))} ago`;
  label.className = isLive && seconds > STALE_SECONDS ? "stale" : "";
}

/** A label such as "2 min ago". */
export function age(/** @type {number} */ millis) {
  const label = make("time");
  label.dateTime = new Date(millis).toISOString();
  tick(label);
  return label;
}

setInterval(() => document.querySelectorAll("time").forEach(tick), 1000);
