// What can be offered at the caret of a selector, and the text that each offer gives.

/** @import { Labels } from "./answers.js" */
/** @typedef {{ label: string, text: string, caret: number, endsTerm: boolean }} Offer */

const MOST_OFFERS = 50;
/** Whole terms, and then the one that is being typed: its name, and perhaps its operator, quote and value. */
const TYPED =
  /^(\s*\{?(?:\s*[\w.]+\s*(?:=~|!~|!=|=)\s*(?:"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*')\s*,)*\s*)([\w.]*)(?:\s*(=~|!~|!=|=)\s*["']?((?:[^"'\\]|\\.)*))?$/;
/** The short names that a selector also takes. */
const ALIASES = new Map([
  ["service", "service_name"],
  ["pid", "process_pid"],
  ["comm", "thread_name"],
]);

/**
 * Those that begin with `part` come first.
 * @param {string[]} all
 * @param {string} part
 */
function matching(all, part) {
  const place = (/** @type {string} */ it) => it.toLowerCase().indexOf(part.toLowerCase());
  return [...all.filter((it) => place(it) === 0), ...all.filter((it) => place(it) > 0)].slice(0, MOST_OFFERS);
}

/**
 * @param {string} text
 * @param {number} caret
 * @param {Labels} labels
 * @returns {Offer[]}
 */
export function offers(text, caret, labels) {
  const [, earlier, name, operator, value] = TYPED.exec(text.slice(0, caret)) ?? [];
  if (earlier === undefined) return [];
  const [start, after] = [earlier.includes("{") ? earlier : `{${earlier}`, text.slice(caret)];
  /** @type {(label: string, term: string, rest: string, endsTerm: boolean) => Offer} */
  const offer = (label, term, rest, endsTerm) => {
    const brace = rest.trimEnd().endsWith("}") ? "" : "}";
    return { label, text: start + term + rest + brace, caret: start.length + term.length, endsTerm };
  };
  if (!operator) {
    const rest = after.replace(/^[\w.]*/, "");
    const [opening, closing] = /^\s*[=!]/.test(rest) ? ["", ""] : ['="', '"'];
    return matching(Object.keys(labels), name).map((it) => offer(it, it + opening, closing + rest, false));
  }
  const label = ALIASES.get(name) ?? name.replaceAll(".", "_");
  const rest = after.replace(/^[^"',}]*["']?/, "");
  return matching(Object.hasOwn(labels, label) ? labels[label] : [], value).map((it) => {
    const literal = operator.endsWith("~") ? it.replace(/[\\.+*?()|[\]{}^$]/g, "\\$&") : it;
    return offer(it, `${name}${operator}"${literal.replace(/["\\]/g, "\\$&")}"`, rest, true);
  });
}
