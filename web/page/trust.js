// Whether the data can be trusted, judged from an agent's status or a recording's manifest.

/** @import { Part, Source } from "./answers.js" */
/** @typedef {{ clause: string, losesData: boolean }} Trouble */

const LIST = new Intl.ListFormat("en");

/**
 * @param {unknown} value
 * @returns {Part[]}
 */
export const partsIn = (value) =>
  [value]
    .flat()
    .filter((it) => it instanceof Object && "state" in it && "name" in it)
    .map((it) => /** @type {Part} */ (it));

/**
 * @param {string} section
 * @param {Part} part One that has failed, or is degraded.
 * @returns {Trouble | null}
 */
function troubleOf(section, { name, state }) {
  const hasFailed = state === "failed";
  switch (section) {
    case "signals":
      return { clause: `the ${name} signal ${hasFailed ? "has failed" : "has limits"}`, losesData: hasFailed };
    case "exporters":
      return name === "store"
        ? { clause: "the agent has trouble storing it", losesData: hasFailed }
        : { clause: `the ${name} exporter has trouble sending it`, losesData: false };
    case "config":
      return { clause: "the last change of the configuration was not applied in full", losesData: false };
    default:
      // Few machines offer every feature in full.
      return hasFailed ? { clause: `${name} has failed`, losesData: false } : null;
  }
}

/**
 * @param {Source} source
 * @returns {Trouble[]}
 */
export function troubles({ status, losses }) {
  const ofParts = Object.entries(status ?? {}).flatMap(([section, value]) =>
    partsIn(value)
      .filter(({ state }) => state === "failed" || state === "degraded")
      .flatMap((part) => troubleOf(section, part) ?? []),
  );
  const isLossy = losses.some(({ weight }) => weight === "serious");
  return [...(isLossy ? [{ clause: "enough was lost to change the results", losesData: true }] : []), ...ofParts];
}

/**
 * One sentence, and the class that colours it.
 * @param {Source} source
 */
export function verdict(source) {
  const all = troubles(source);
  const clauses = LIST.format(all.map(({ clause }) => clause));
  if (all.some(({ losesData }) => losesData)) return { text: `The data is incomplete: ${clauses}.`, style: "failed" };
  if (all.length > 0) return { text: `The data can be trusted, but ${clauses}.`, style: "degraded" };
  const lost = source.losses.length > 0 ? "the losses below are minor" : "nothing was lost";
  return { text: `The data can be trusted: no signal has failed, and ${lost}.`, style: "ok" };
}
