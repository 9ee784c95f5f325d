// The list of services, each with how its threads' time divides.

import { byId, focusNext, make, onKeys, refill, typed } from "./dom.js";
import * as format from "./format.js";
import { matcher } from "./search.js";
import { state, update } from "./state.js";

/** @import { Finding, Threads, Timeline } from "./answers.js" */

const [list, filter] = [byId("services"), typed("service-filter", HTMLInputElement)];

/** @type {Timeline | null} */
let shown = null;
/** @type {Map<string, number>} How many findings each service has. The one with the most important comes first. */
let counts = new Map();

/** @param {Threads} threads */
function bar({ running, waits }) {
  const parts = Object.entries({ running, queued: waits?.queued ?? 0, blocked: waits?.blocked ?? 0 });
  const sum = parts.reduce((all, [, part]) => all + part, 0);
  const spans = parts.map(([name, part]) => {
    const span = make("span", name);
    span.style.width = `${sum > 0 ? (100 * part) / sum : 0}%`;
    return span;
  });
  return make("span", "split", ...spans);
}

/**
 * @param {string} service Empty for all.
 * @param {Threads | null} threads
 */
function entry(service, threads) {
  const name = service || "All services";
  const button = make("button", "", make("span", "name", name));
  const count = counts.get(service);
  const badge = make("span", "badge", count ? String(count) : "");
  if (count) badge.title = badge.ariaLabel = count === 1 ? "1 finding" : `${count} findings`;
  button.append(badge);
  if (threads) button.append(make("span", "faint", format.threads(threads.running)), bar(threads));
  button.value = service;
  button.title = threads ? `${name}. Threads on average: ${format.states(threads)}` : name;
  button.ariaPressed = String(service === state.service);
  // The arrows move within the list, so Tab needn't pass through all of it.
  button.tabIndex = service === state.service ? 0 : -1;
  button.onclick = () => {
    // Its findings are at the top.
    if (count) scrollTo({ top: 0 });
    // A whole name was picked from the last service's profile, and would find nothing in the next.
    update({ service, zoom: "", ...(state.search.startsWith('"') ? { search: "" } : {}) });
  };
  return make("li", "", button);
}

function drawList() {
  const accepts = matcher(filter.value) ?? (() => true);
  const threads = new Map(shown?.services.map((it) => [it.name, it.threads]));
  const names = [...new Set([...counts.keys(), ...threads.keys(), state.service])];
  const listed = names.filter((name) => name && (accepts(name) || name === state.service));
  refill(list, entry("", shown?.all ?? null), ...listed.map((name) => entry(name, threads.get(name) ?? null)));
  const rest = shown?.more_services;
  byId("services-rest").textContent = rest
    ? `${format.count(rest)} quieter services are not listed. Find them with a selector.`
    : "";
}

/**
 * Those with findings come first, and then the busiest.
 * @param {Timeline | null} timeline
 * @param {Finding[]} findings
 */
export function showServices(timeline, findings) {
  [shown, counts] = [timeline, new Map()];
  for (const { service } of findings) counts.set(service, (counts.get(service) ?? 0) + 1);
  drawList();
}

export function focusServices() {
  [...list.querySelectorAll("button")].find((button) => button.value === state.service)?.focus();
}

filter.oninput = drawList;
onKeys(filter, { ArrowDown: () => focusNext(list, 1) });
onKeys(list, { ArrowDown: () => focusNext(list, 1), ArrowUp: () => focusNext(list, -1) });
