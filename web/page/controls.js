// The tabs, the buttons and boxes above a profile, and the link to share.

import { tabsOf } from "./choice.js";
import { byId, focusNext, make, onKeys, refill, typed } from "./dom.js";
import { nextMatch } from "./flame.js";
import { fragment, state, update } from "./state.js";
import { writeTime } from "./times.js";
import { troubles } from "./trust.js";
import { inOrder, meaningOf, nameOf } from "./types.js";

/** @import { Choice } from "./choice.js" */

const tabs = [...byId("tabs").querySelectorAll("button")];
const [search, idle, own] = ["search", "idle", "own"].map((id) => typed(id, HTMLInputElement));

/** @type {Choice | null} */
let choice = null;

/** @param {Choice} its */
function showTabs({ source, tab }) {
  const available = tabsOf(source);
  for (const button of tabs) {
    button.hidden = !available.includes(button.value);
    button.ariaSelected = String(button.value === tab);
    button.tabIndex = button.value === tab ? 0 : -1;
  }
  byId("panel").setAttribute("aria-labelledby", `tab-${tab}`);
  const count = troubles(source).length;
  const badge = count > 0 ? ` · ${count} ${count === 1 ? "problem" : "problems"}` : "";
  byId("tab-status").replaceChildren("Status", make("span", "degraded", badge));
}

/** @param {Choice} its */
function showTypes({ source, type }) {
  const buttons = inOrder(source.types).map((next) => {
    const button = Object.assign(make("button", "", nameOf(next)), { value: next, title: meaningOf(next) });
    button.ariaPressed = String(next === type);
    // A search for a function means nothing among system calls, nor one for an errno among functions.
    const keepsSearch = (next === "syscalls") === (type === "syscalls");
    button.onclick = () => update({ type: next, zoom: "", ...(keepsSearch ? {} : { search: "", sort: "" }) });
    return button;
  });
  refill(byId("types"), ...buttons);
}

/** @param {Choice} its */
function showTools({ tab, type, ...settings }) {
  byId("tools").hidden = byId("types").hidden = tab === "status";
  [byId("idle-label").hidden, idle.checked] = [settings.idle === null, Boolean(settings.idle)];
  [byId("own-label").hidden, own.checked] = [settings.own === null, Boolean(settings.own)];
  byId("unzoom").hidden = !state.zoom;
  byId("download").hidden = tab !== "profile";
  if (search.value !== state.search) search.value = state.search;
  search.placeholder = `Search for ${type === "syscalls" ? "a call, an errno or a service" : "a function"}  ( / )`;
}

/** @param {Choice} its */
export function showControls(its) {
  choice = its;
  const title = its.source.title || location.host;
  byId("title").textContent = title;
  document.title = [state.service, title, "Sojourn"].filter(Boolean).join(" · ");
  showTabs(its);
  showTypes(its);
  showTools(its);
}

/** A link to "the last 15 minutes" would show its reader another time. The address itself goes on meaning that. */
async function share() {
  const link = new URL(fragment(choice?.shown ? { end: writeTime(choice.shown.end) } : {}), location.href).href;
  const box = typed("link", HTMLInputElement);
  box.value = link;
  try {
    await navigator.clipboard.writeText(link);
    byId("share").textContent = "Copied";
    setTimeout(() => (byId("share").textContent = "Copy link"), 3000);
  } catch {
    // Plain HTTP has a clipboard only on loopback.
    typed("sharing", HTMLDialogElement).showModal();
    box.select();
  }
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
idle.onchange = () => update({ idle: idle.checked ? "1" : "" });
own.onchange = () => update({ own: own.checked ? "1" : "", zoom: "" });
byId("share").onclick = share;
byId("help").onclick = () => typed("keys", HTMLDialogElement).showModal();
byId("unzoom").onclick = () => update({ zoom: "" });
