// The keys that work anywhere on the page. Most press a button, if that is shown.

import { byId, onKeys, typed } from "./dom.js";
import { nextMatch } from "./flame.js";
import { focusServices } from "./services.js";

/** @param {HTMLElement | null | undefined} element */
const press = (element) => element?.checkVisibility() && element.click();

const BUTTONS = {
  1: "tab-profile",
  2: "tab-compare",
  3: "tab-status",
  "?": "help",
  b: "mark",
  z: "narrow",
  Z: "widen",
  r: "refresh",
  d: "download",
  o: "own",
  i: "idle",
};

function nextType() {
  const types = [...byId("types").querySelectorAll("button")];
  press(types.at((types.findIndex((button) => button.ariaPressed === "true") + 1) % types.length));
}

onKeys(
  document.body,
  {
    ...Object.fromEntries(Object.entries(BUTTONS).map(([key, id]) => [key, () => press(byId(id))])),
    "/": () => typed("search", HTMLInputElement).select(),
    l: () => byId("selector").focus(),
    s: focusServices,
    e: () => byId("finding-list").querySelector("a")?.focus(),
    t: () => byId("timeline").focus(),
    f: () => byId("flame").focus(),
    p: nextType,
    n: () => nextMatch(1),
    N: () => nextMatch(-1),
  },
  ({ target }) => !(target instanceof Element && target.closest("input:not([type=checkbox]), select, dialog")),
);
