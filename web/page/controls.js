// The buttons, boxes and keys that change the state, and how they show it.

import { byId, focusNext, make, onKeys, refill, typed } from "./dom.js";
import { nextMatch } from "./flame.js";
import * as format from "./format.js";
import { focusServices } from "./services.js";
import { readRange, state, update, writeRange, writeTime } from "./state.js";
import { problems } from "./status.js";

/** @import { Range, Source } from "./answers.js" */

/**
 * @typedef {object} Choice The state, as far as the source allows it.
 * @property {Source} source
 * @property {string} tab
 * @property {string} type
 * @property {Range | null} shown By the timeline.
 * @property {Range | null} range The selection, or else all that is shown.
 * @property {Range | null} baseline
 */

const TYPE_NAMES = new Map([
  ["cpu", "CPU"],
  ["offcpu", "Off-CPU"],
  ["wall", "Wall"],
  ["wakeups", "Wakeups"],
  ["tail", "Slowest"],
  ["syscalls", "Syscalls"],
  ["tasks", "Tasks"],
  ["heap", "Heap"],
  ["alloc", "Allocated"],
  ["growth", "Growth"],
  ["resident", "Resident"],
  ["foreign", "Stacks"],
]);
const LENGTHS = [60, 300, 900, 3600, 21600, 86400];

const tabs = [...byId("tabs").querySelectorAll("button")];
const [search, selector, idle] = ["search", "selector", "idle"].map((id) => typed(id, HTMLInputElement));
const last = typed("last", HTMLSelectElement);

/** @type {Choice | null} */
let choice = null;
let shownSelector = "";

/** @param {Source} source */
export function tabsOf({ types, has_times, status }) {
  const has = { profile: true, syscalls: types.includes("syscalls"), compare: has_times, status: status !== null };
  return Object.entries(has)
    .filter(([, is]) => is)
    .map(([tab]) => tab);
}

/** Whether idle waits are left out of it unless they are asked for. */
export const hidesIdle = (/** @type {string} */ type) => ["offcpu", "wakeups", "tasks"].includes(type);

/** @param {Choice} its */
function showTime({ source, shown, range }) {
  byId("history").hidden = last.hidden = byId("refresh").hidden = !source.has_times;
  const lengths = [...new Set([...LENGTHS.map(String), state.last])];
  last.replaceChildren(...lengths.map((it) => new Option(format.duration(Number(it)), it, false, it === state.last)));
  byId("range").textContent = range
    ? `${format.range(range)} (${format.duration((range.end - range.start) / 1000)})`
    : "";
  for (const id of ["narrow", "clear"]) typed(id, HTMLButtonElement).disabled = !state.range;
  typed("mark", HTMLButtonElement).disabled = !shown;
  byId("mark").textContent = state.baseline && !state.range ? "Drop baseline" : "Use as baseline";
}

/** @param {Choice} its */
function showTools({ source, tab, type }) {
  const available = tabsOf(source);
  for (const button of tabs) {
    button.hidden = !available.includes(button.value);
    button.ariaSelected = String(button.value === tab);
    button.tabIndex = button.value === tab ? 0 : -1;
  }
  byId("panel").setAttribute("aria-labelledby", `tab-${tab}`);
  const count = source.status ? problems(source.status) : 0;
  byId("tab-status").replaceChildren(
    source.is_live ? "Status" : "Manifest",
    make("span", "degraded", count > 0 ? ` · ${count} to look at` : ""),
  );
  const types = source.types.map((name) => {
    const button = make("button", "", TYPE_NAMES.get(name) ?? name);
    button.value = name;
    button.ariaPressed = String(name === type);
    button.onclick = () => update({ type: name, zoom: "" });
    return button;
  });
  refill(byId("types"), ...types);
  const hasGraph = tab === "profile" || tab === "compare";
  byId("tools").hidden = tab === "status";
  byId("types").hidden = !hasGraph;
  byId("idle-label").hidden = !hasGraph || !hidesIdle(type);
  byId("unzoom").hidden = !hasGraph || !state.zoom;
  byId("download").hidden = tab !== "profile";
}

/** @param {Choice} its */
export function showControls(its) {
  choice = its;
  const title = its.source.title || location.host;
  byId("title").textContent = title;
  document.title = [state.service, title, "Sojourn"].filter(Boolean).join(" · ");
  if (search.value !== state.search) search.value = state.search;
  // What is being typed stays.
  if (shownSelector !== state.selector) selector.value = shownSelector = state.selector;
  idle.checked = Boolean(state.idle);
  showTime(its);
  showTools(its);
}

/** A link to "the last 15 minutes" would show its reader another time. */
async function share() {
  if (choice?.shown) update({ end: writeTime(choice.shown.end) }, { isSmallStep: true });
  const button = byId("share");
  try {
    await navigator.clipboard.writeText(location.href);
    button.textContent = "Copied";
  } catch {
    // Plain HTTP has a clipboard only on loopback.
    button.textContent = "Copy the address bar";
  }
  setTimeout(() => (button.textContent = "Copy link"), 3000);
}

for (const button of tabs) button.onclick = () => update({ tab: button.value });
onKeys(byId("tabs"), {
  ArrowLeft: () => focusNext(byId("tabs"), -1)?.click(),
  ArrowRight: () => focusNext(byId("tabs"), 1)?.click(),
});
search.oninput = () => update({ search: search.value }, { isSmallStep: true });
onKeys(search, {
  Enter: () => nextMatch(1),
  Escape: () => (state.search ? update({ search: "" }) : search.blur()),
});
selector.onchange = () => update({ selector: selector.value, zoom: "" });
idle.onchange = () => update({ idle: idle.checked ? "1" : "" });
last.onchange = () => update({ last: last.value });
byId("share").onclick = share;
byId("help").onclick = () => typed("keys", HTMLDialogElement).showModal();
byId("unzoom").onclick = () => update({ zoom: "" });
byId("clear").onclick = () => update({ range: "" });
byId("narrow").onclick = () => {
  const range = readRange(state.range);
  if (range) update({ last: String((range.end - range.start) / 1000), end: writeTime(range.end), range: "" });
};
byId("mark").onclick = () => {
  if (state.baseline && !state.range) update({ baseline: "" });
  else if (choice?.range) update({ baseline: writeRange(choice.range) });
};

/** @param {HTMLElement | null | undefined} element */
const press = (element) => element?.checkVisibility() && element.click();

onKeys(
  document.body,
  {
    ...Object.fromEntries(tabs.map((button, at) => [String(at + 1), () => press(button)])),
    "/": () => search.select(),
    "?": () => press(byId("help")),
    s: focusServices,
    t: () => byId("timeline").focus(),
    f: () => byId("flame").focus(),
    p: () => {
      const types = [...byId("types").querySelectorAll("button")];
      press(types.at((types.findIndex((button) => button.value === choice?.type) + 1) % types.length));
    },
    n: () => nextMatch(1),
    N: () => nextMatch(-1),
    b: () => press(byId("mark")),
    z: () => press(byId("narrow")),
    r: () => press(byId("refresh")),
    d: () => press(byId("download")),
  },
  ({ target }) => !(target instanceof Element && target.closest("input:not([type=checkbox]), select, dialog")),
);
