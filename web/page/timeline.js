// The timeline: a lane for each state of a thread, and the selection on them.

import { byId, make, onKeys } from "./dom.js";
import * as format from "./format.js";
import { state, update } from "./state.js";
import { readRange, writeRange } from "./times.js";

/** @import { Column, Range, Threads, Timeline } from "./answers.js" */

/**
 * Each lane has a scale of its own, as a few running threads would vanish beside hundreds of blocked ones. Its
 * `heights` are the state's own and a lesser one on top, or null where it wasn't measured.
 * @type {{ name: string, heights: (threads: Threads) => [number, number] | null }[]}
 */
const LANES = [
  { name: "Running", heights: ({ running, stolen }) => [running, stolen] },
  { name: "Queued", heights: ({ waits }) => waits && [waits.queued, 0] },
  { name: "Blocked", heights: ({ waits }) => waits && [waits.blocked, showsIdle ? waits.idle : 0] },
];
/** The least height of a lane, in threads, so that noise doesn't look like load. */
const LEAST_SCALE = 0.01;
const TICK_SECONDS = [1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 21600, 43200, 86400, 604800];
const SVG = "http://www.w3.org/2000/svg";

const area = byId("timeline");
const [selection, baseline] = [make("div", "selection"), make("div", "baseline", make("span", "", "baseline"))];

/** @type {Column[]} */
let columns = [];
/** @type {Range} */
let shown = { start: 0, end: 1 };
let showsIdle = false;
/** The column where a selection by keys began, and the one that moves. */
let [anchor, head] = [0, 0];
/** @type {{ element: HTMLElement, from: number } | null} */
let dragged = null;

/** From 0 to 100. */
const place = (/** @type {number} */ time) =>
  Math.max(0, Math.min(100, (100 * (time - shown.start)) / (shown.end - shown.start)));

/**
 * @param {HTMLElement} element
 * @param {Range | null} range
 */
function cover(element, range) {
  element.hidden = !range || range.end <= shown.start || range.start >= shown.end;
  if (range) element.style.left = `${place(range.start)}%`;
  if (range) element.style.right = `${100 - place(range.end)}%`;
  return element;
}

/** @param {(typeof LANES)[number]} lane */
function drawLane({ name, heights }) {
  const all = columns.map((column) => heights(column.threads));
  const peak = Math.max(0, ...all.map((its) => (its ? its[0] + its[1] : 0)));
  const scale = Math.max(peak, LEAST_SCALE);
  const chart = document.createElementNS(SVG, "svg");
  chart.setAttribute("viewBox", "0 0 100 1");
  chart.setAttribute("preserveAspectRatio", "none");
  chart.classList.add(name.toLowerCase());
  /** @type {Record<string, (its: [number, number] | null) => number>} */
  const layers = {
    unmeasured: (its) => (its ? 0 : scale),
    lesser: (its) => (its ? its[0] + its[1] : 0),
    own: (its) => its?.[0] ?? 0,
  };
  for (const [layer, height] of Object.entries(layers)) {
    const bars = columns.map((it, at) => `M${place(it.start)} 1V${1 - height(all[at]) / scale}H${place(it.end)}V1z`);
    const path = chart.appendChild(document.createElementNS(SVG, "path"));
    path.classList.add(layer);
    path.setAttribute("d", bars.join(""));
  }
  const remark = all.some(Boolean) ? `peak ${format.threads(peak)}` : all.length > 0 ? "not measured" : "no data";
  return { chart, legend: make("div", name.toLowerCase(), name, make("small", "faint", remark)) };
}

function gaps() {
  const edges = [shown.start, ...columns.flatMap(({ start, end }) => [start, end]), shown.end];
  const between = edges.flatMap((start, at) => (at % 2 === 0 ? [{ start, end: edges[at + 1] }] : []));
  // The ends of windows that touch are rounded apart.
  return between.filter(({ start, end }) => end - start > 2).map((gap) => cover(make("div", "gap", "no data"), gap));
}

/** @param {Timeline["oom_kills"][number]} kill */
function markKill({ time, service }) {
  const mark = make("div", "kill", make("span", "", `OOM kill: ${service}`));
  mark.classList.toggle("early", place(time) < 25);
  return cover(mark, { start: time, end: time + 1 });
}

function drawAxis() {
  const least = ((shown.end - shown.start) / 1000) * (90 / Math.max(area.clientWidth, 90));
  const step = 1000 * (TICK_SECONDS.find((seconds) => seconds >= least) ?? Math.ceil(least / 86400) * 86400);
  const ticks = [];
  for (let time = Math.ceil(shown.start / step) * step; place(time) < 95; time += step) {
    const tick = make("span", "", step < 86_400_000 ? format.clock(time) : format.day(time));
    tick.style.left = `${place(time)}%`;
    ticks.push(tick);
  }
  byId("axis").replaceChildren(...ticks);
}

/**
 * @param {Range} range
 * @param {Timeline} timeline
 * @param {boolean} withIdle
 */
export function showTimeline(range, timeline, withIdle) {
  [shown, columns, showsIdle] = [range, timeline.columns, withIdle];
  const lanes = LANES.map(drawLane);
  byId("legend").replaceChildren(...lanes.map((lane) => lane.legend));
  area.replaceChildren(...lanes.map((lane) => lane.chart), ...gaps(), baseline, selection);
  area.append(...timeline.oom_kills.filter(({ time }) => time >= shown.start && time <= shown.end).map(markKill));
  drawAxis();
  if (dragged) return;
  cover(selection, readRange(state.range));
  cover(baseline, readRange(state.baseline));
}

/** A note if the data of a range reaches far past its ends. */
export function overhang(/** @type {Range} */ range, /** @type {Timeline} */ { columns: its }) {
  const covered = {
    start: Math.min(range.start, its.at(0)?.start ?? Infinity),
    end: Math.max(range.end, its.at(-1)?.end ?? 0),
  };
  const isWider = covered.end - covered.start > 1.25 * (range.end - range.start);
  return isWider ? [`The agent stores whole intervals, so the figures below cover ${format.range(covered)}.`] : [];
}

const chosen = () => ({ start: columns[Math.min(anchor, head)].start, end: columns[Math.max(anchor, head)].end });

/** @param {PointerEvent} event */
function timeAt(event) {
  const box = area.getBoundingClientRect();
  const share = Math.max(0, Math.min(1, (event.clientX - box.left) / box.width));
  return Math.min(Math.round(shown.start + share * (shown.end - shown.start)), shown.end - 1);
}

/** @param {Range} range */
const columnsIn = ({ start, end }) => columns.filter((column) => column.start <= end && start <= column.end);

/**
 * Whole columns. Within a gap it is that very time, so that no other passes for it.
 * @param {number[]} times
 * @returns {Range}
 */
function snapped(...times) {
  const range = { start: Math.min(...times), end: Math.max(...times) + 1 };
  const touched = columnsIn(range);
  return touched.length > 0 ? { start: touched[0].start, end: touched[touched.length - 1].end } : range;
}

/** @param {Column | undefined} column */
function describe(column) {
  byId("pointed").textContent = column
    ? `Threads at ${format.clock(column.start)}: ${format.states(column.threads)}`
    : "No data then";
}

area.onpointerdown = (/** @type {PointerEvent} */ event) => {
  if (event.button !== 0) return;
  area.setPointerCapture(event.pointerId);
  dragged = { element: cover(event.shiftKey ? baseline : selection, snapped(timeAt(event))), from: timeAt(event) };
};
area.onpointermove = (/** @type {PointerEvent} */ event) => {
  const time = timeAt(event);
  describe(columnsIn({ start: time, end: time + 1 }).at(0));
  if (dragged) cover(dragged.element, snapped(dragged.from, time));
};
area.onpointerup = (/** @type {PointerEvent} */ event) => {
  if (!dragged) return;
  const [name, range] = [dragged.element === baseline ? "baseline" : "range", snapped(dragged.from, timeAt(event))];
  dragged = null;
  update({ [name]: writeRange(range) });
};
area.onpointercancel = () => {
  dragged = null;
  update({});
};
area.onpointerleave = area.onblur = () => (byId("pointed").textContent = "");
new ResizeObserver(drawAxis).observe(area);

/** @param {(at: number) => number} next Gives the column to move to. */
const move = (next) => (/** @type {KeyboardEvent} */ event) => {
  if (columns.length === 0) return;
  const range = readRange(state.range);
  // The selection may have come from a link.
  if (range && (Math.max(anchor, head) >= columns.length || writeRange(chosen()) !== state.range)) {
    anchor = Math.max(
      0,
      columns.findIndex((column) => column.end > range.start),
    );
    head = Math.max(
      anchor,
      columns.findLastIndex((column) => column.start < range.end),
    );
  }
  head = Math.max(0, Math.min(columns.length - 1, next(range ? head : columns.length)));
  if (!event.shiftKey || !range) anchor = head;
  describe(columns[head]);
  update({ range: writeRange(chosen()) }, { isSmallStep: range !== null });
};

onKeys(area, {
  ArrowLeft: move((at) => at - 1),
  ArrowRight: move((at) => at + 1),
  Home: move(() => 0),
  End: move(() => columns.length),
  Escape: () => byId("clear").click(),
});
