// Notes and errors. Several answers may bring the same one, and it is shown once.

import { byId, make, withCode } from "./dom.js";
import { sentence } from "./format.js";

/** @type {Map<string, string[]>} By the id of their list. A note stands in the first list that has it. */
const notes = new Map(["link-notes", "timeline-notes", "findings-notes", "notes"].map((id) => [id, []]));
/** @type {Map<string, string>} By the part of the page that failed. */
const problems = new Map();

/**
 * @param {string} id
 * @param {string[]} list
 */
export function showNotes(id, list) {
  notes.set(id, list.map(sentence));
  const seen = new Set();
  for (const [its, all] of notes) {
    byId(its).replaceChildren(
      ...all.filter((it) => !seen.has(it) && seen.add(it)).map((it) => make("li", "", ...withCode(it))),
    );
  }
}

/**
 * @param {string} part
 * @param {string | null} text Null once that part works again.
 */
export function showProblem(part, text) {
  if ((problems.get(part) ?? null) === text) return;
  if (text === null) problems.delete(part);
  else problems.set(part, text);
  byId("problems").replaceChildren(...[...new Set(problems.values())].map((it) => make("p", "problem", sentence(it))));
}
