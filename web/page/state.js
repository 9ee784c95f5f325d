// The view's state. All of it lies in the URL's fragment, so a link or the Back button restores it.

import { readRange, readTime } from "./times.js";

const DEFAULTS = {
  tab: "profile",
  type: "",
  service: "",
  selector: "",
  // Whether idle waits are shown, and whether stacks are folded into the user's own functions.
  idle: "",
  own: "",
  search: "",
  zoom: "",
  sort: "",
  // The timeline's length in seconds, and its end. Without one it ends with the newest data.
  last: "900",
  end: "",
  // The selection, and the baseline of a comparison.
  range: "",
  baseline: "",
};

/** @typedef {typeof DEFAULTS} State */

const NAMES = /** @type {(keyof State)[]} */ (Object.keys(DEFAULTS));

/** @type {Partial<Record<keyof State, [(text: string) => unknown, string]>>} Each test, and what it asks for. */
const FORMS = {
  last: [(text) => Number(text) >= 0.001 && Number(text) < 1e10, "a number of seconds"],
  end: [readTime, "a complete time"],
  range: [readRange, "two complete times, the earlier first"],
  baseline: [readRange, "two complete times, the earlier first"],
};

export const state = { ...DEFAULTS };

/** Of the link that was opened last: what was ignored in it, and whether the server has yet to check its selector. */
export const opened = { notes: /** @type {string[]} */ ([]), isUnchecked: false };

/** The fragment of a link to this view, after some changes. */
export function fragment(/** @type {Partial<State>} */ changes = {}) {
  const next = { ...state, ...changes };
  const pairs = NAMES.filter((name) => next[name] !== DEFAULTS[name]).map((name) => [name, next[name]]);
  return `#${new URLSearchParams(pairs)}`.replaceAll("%3A", ":").replaceAll("%2F", "/");
}

/**
 * Goes on without a part of the link, and says so.
 * @param {keyof State} name
 * @param {string} cause
 */
export function ignore(name, cause) {
  opened.notes.push(`The link's ${name}=${state[name]} was ignored, and the default is shown: ${cause}.`);
  state[name] = DEFAULTS[name];
  history.replaceState(null, "", fragment());
}

function readLink() {
  const given = new URLSearchParams(location.hash.slice(1));
  for (const name of NAMES) state[name] = given.get(name) || DEFAULTS[name];
  // System calls have had a tab of their own, and people keep their links.
  if (state.tab === "syscalls") Object.assign(state, { tab: "profile", type: "syscalls" });
  const unknown = [...given.keys()].filter((name) => !Object.hasOwn(DEFAULTS, name));
  opened.notes = unknown.map((name) => `The link's "${name}" was ignored: the page has no such setting.`);
  opened.isUnchecked = state.selector !== "";
  for (const name of NAMES) {
    const form = FORMS[name];
    if (form && state[name] && !form[0](state[name])) ignore(name, `it should be ${form[1]}`);
  }
}

/** @type {() => Promise<void>} */
let render = async () => {};

/** Calls `listener` now, and after each change. */
export function follow(/** @type {() => Promise<void>} */ listener) {
  render = listener;
  const open = () => {
    readLink();
    render();
  };
  addEventListener("hashchange", open);
  open();
}

/**
 * A small step, such as a typed letter, gets no entry of its own in the browser's history.
 * @param {Partial<State>} changes
 */
export function update(changes, { isSmallStep = false } = {}) {
  Object.assign(state, changes);
  opened.notes = [];
  const next = fragment();
  if (next !== (location.hash || "#")) history[isSmallStep ? "replaceState" : "pushState"](null, "", next);
  return render();
}
