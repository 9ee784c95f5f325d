// Numbers and times for people.

/** @import { Range, Threads } from "./answers.js" */

const MILLIONTHS = "millionths of ";

/** @param {number} number */
export const count = (number) => Math.round(number).toLocaleString("en-US");

/**
 * As the commands write it.
 * @param {number} amount
 * @param {string} unit
 */
export function weight(amount, unit = "nanoseconds") {
  if (unit.startsWith(MILLIONTHS)) [amount, unit] = [amount / 1e6, unit.slice(MILLIONTHS.length)];
  const size = Math.abs(amount);
  if (unit === "bytes" && size >= 1024) {
    const power = Math.min(Math.floor(Math.log2(size) / 10), 4);
    return `${(amount / 1024 ** power).toFixed(1)} ${"KMGT"[power - 1]}iB`;
  }
  if (unit !== "nanoseconds") return `${size < 10 ? Number(amount.toPrecision(2)) : count(amount)} ${unit}`;
  if (size < 1e3) return `${Math.round(amount)} ns`;
  if (size < 1e6) return `${(amount / 1e3).toFixed(1)} µs`;
  return size < 1e9 ? `${(amount / 1e6).toFixed(1)} ms` : `${(amount / 1e9).toFixed(2)} s`;
}

/**
 * @param {number} part
 * @param {number} whole
 */
export function percent(part, whole) {
  const share = whole > 0 ? (100 * part) / whole : 0;
  return share > 0 && share < 0.005 ? "<0.01%" : `${share.toFixed(2)}%`;
}

/**
 * @param {number} before
 * @param {number} after
 */
export function change(before, after) {
  if (before === 0) return after === 0 ? "" : "new";
  return after === 0 ? "gone" : `${after < before ? "" : "+"}${(100 * (after / before - 1)).toFixed(1)}%`;
}

/**
 * An average number of threads. What is small doesn't pass for nothing.
 * @param {number} number
 */
export function threads(number) {
  if (number > 0 && number < 0.005) return "<0.01";
  return number.toFixed(number < 100 ? 2 : 0);
}

/** @param {Threads} its */
export function states({ running, stolen, waits }) {
  const rest = waits
    ? [`${threads(waits.queued)} queued`, `${threads(waits.blocked)} blocked`, `${threads(waits.idle)} idle`]
    : ["waits not measured"];
  return [`${threads(running)} running`, ...rest, ...(stolen >= 0.005 ? [`${threads(stolen)} stolen`] : [])].join(", ");
}

/** @param {number} seconds */
export function duration(seconds) {
  if (seconds < 120) return `${Number(seconds.toFixed(1))} s`;
  if (seconds >= 2 * 86400) return `${count(seconds / 86400)} days`;
  return seconds < 3600 ? `${Number((seconds / 60).toFixed(1))} min` : `${Number((seconds / 3600).toFixed(1))} h`;
}

/**
 * Always UTC, as in the agent's log, so that all who open a link read the same times.
 * @param {number} millis
 */
export const clock = (millis) => new Date(millis).toISOString().slice(11, 19);

/** @param {number} millis */
export const exactClock = (millis) => new Date(millis).toISOString().slice(11, 23);

/** @param {number} millis */
export const day = (millis) => new Date(millis).toISOString().slice(0, 10);

/** The commands' notes and errors begin in lower case, and have no full stop. A name at the start stays as it is. */
export const sentence = (/** @type {string} */ text) =>
  text.replace(/^[a-z](?=[a-z']*,? )/, (first) => first.toUpperCase()).replace(/(?<=[^.…])$/, ".");

/** @param {Range} its */
export function range({ start, end }) {
  return `${day(start)} ${clock(start)} to ${day(end) === day(start) ? "" : day(end) + " "}${clock(end)} UTC`;
}
