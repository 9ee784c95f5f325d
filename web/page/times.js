// Times and ranges as links hold them, and as people type them.

/** @import { Range } from "./answers.js" */

const LATEST = Date.UTC(2286, 0);
/** @type {Record<string, number>} */
const SECONDS = { s: 1, m: 60, min: 60, h: 3600, d: 86400 };
const RELATIVE = /^(?:now)?\s*-\s*(\d+(?:\.\d+)?)\s*(s|m|min|h|d)$/;
const ABSOLUTE = /^(?:(\d{4}-\d\d-\d\d)[T ]*)?(?:(\d\d?)(:\d\d(?::\d\d(?:\.\d+)?)?))?\s*(Z|UTC|[+-]\d\d:\d\d)?$/;

/** @param {number} millis */
const ifPossible = (millis) => (millis > 0 && millis < LATEST ? Math.round(millis) : null);

/** @param {number} millis */
export const writeTime = (millis) => new Date(millis).toISOString();

/** @param {Range} range */
export const writeRange = ({ start, end }) => `${writeTime(start)}/${writeTime(end)}`;

/** Null unless it ends in `Z`, as a time that was cut short could pass for another. */
export const readTime = (/** @type {string} */ text) =>
  /^\d{4}-.*Z$/.test(text) ? ifPossible(Date.parse(text)) : null;

/**
 * @param {string} text
 * @returns {Range | null}
 */
export function readRange(text) {
  const [start, end = null] = text.split("/").map(readTime);
  return start !== null && end !== null && start < end ? { start, end } : null;
}

/** The milliseconds before now that `now`, `-5m` or `now-1h` means. Null for any other text. */
export function readTimeAgo(/** @type {string} */ text) {
  const [, amount, unit] = RELATIVE.exec(text) ?? [];
  return text === "now" ? 0 : unit ? Math.round(1000 * Number(amount) * SECONDS[unit]) : null;
}

/**
 * Takes `-5m`, Unix seconds, a date, a time of day, or both. Null for anything else.
 * @param {string} text
 * @param {number} now
 * @param {string} usualDay For a time of day that comes without one.
 */
export function readTypedTime(text, now, usualDay) {
  const ago = readTimeAgo(text);
  if (ago !== null) return ifPossible(now - ago);
  if (/^\d{9,10}(\.\d+)?$/.test(text)) return ifPossible(1000 * Number(text));
  const [, day, hour, rest, zone = "Z"] = ABSOLUTE.exec(text) ?? [];
  // The browser would take 31 February for a day in March.
  if (!(day || hour) || (day && !new Date(day).toJSON()?.startsWith(day))) return null;
  const clock = hour ? hour.padStart(2, "0") + rest : "00:00";
  return ifPossible(Date.parse(`${day ?? usualDay}T${clock}${zone.replace("UTC", "Z")}`));
}
