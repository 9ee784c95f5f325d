// Asks the server for what the state calls for, and hands the answers to the parts of the page.

import { Latest, download, route } from "./api.js";
import { comparisonView } from "./comparison.js";
import { hidesIdle, showControls, tabsOf } from "./controls.js";
import { byId, refill, showNotes } from "./dom.js";
import { showFindings } from "./findings.js";
import { redraw, showGraph } from "./flame.js";
import * as format from "./format.js";
import { profileView } from "./profile.js";
import { showServices } from "./services.js";
import { onChange, readRange, readTime, selector, state, update, writeTime } from "./state.js";
import { statusView } from "./status.js";
import { syscallsView } from "./syscalls.js";
import { startTheme } from "./theme.js";
import { showTimeline } from "./timeline.js";

/** @import { Findings, Range, Source, Timeline, View } from "./answers.js" */
/** @import { Choice } from "./controls.js" */

const asked = {
  source: new Latest((/** @type {Source} */ answer) => answer),
  timeline: new Latest((/** @type {Timeline} */ answer) => answer),
  services: new Latest((/** @type {Timeline} */ answer) => answer),
  findings: new Latest((/** @type {Findings} */ answer) => answer),
  profile: new Latest(profileView),
  syscalls: new Latest(syscallsView),
  comparison: new Latest(comparisonView),
};

/** Counts the renderings, so that one that was overtaken changes nothing. */
let newest = 0;
let poll = 0;

/**
 * @param {Source} source
 * @returns {Range | null}
 */
function shownBy({ span }) {
  if (!span) return null;
  const [end, length] = [state.end ? readTime(state.end) : span.end, Math.round(Number(state.last) * 1000)];
  if (!(length > 0)) throw new Error(`The link has "${state.last}" where a number of seconds belongs.`);
  return { start: Math.max(end - length, span.start < end ? span.start : 0), end };
}

/**
 * @param {Source} source
 * @returns {Choice}
 */
function choose(source) {
  const { types, usual_type } = source;
  const shown = shownBy(source);
  return {
    source,
    tab: tabsOf(source).includes(state.tab) ? state.tab : "profile",
    type: state.type || (types.find((type) => type === usual_type) ?? types[0] ?? "cpu"),
    shown,
    range: readRange(state.range) ?? shown,
    baseline: readRange(state.baseline),
  };
}

/** @param {Range | null} range */
const times = (range, prefix = "") =>
  range ? { [`${prefix}from`]: writeTime(range.start), [`${prefix}to`]: writeTime(range.end) } : {};

/**
 * @param {string} summary
 * @returns {View}
 */
const message = (summary) => ({ summary, notes: [], graph: null, tables: () => [] });

/**
 * @param {Choice} choice
 * @returns {Promise<View>}
 */
async function viewOf({ source, tab, type, range, baseline }) {
  if (tab === "status") return statusView(source.status ?? {});
  if (source.has_times && !source.span)
    return message(source.is_live ? "Waiting for the first window…" : "There are no windows.");
  if (tab === "syscalls") return asked.syscalls.get(route("page/syscalls", { ...times(range), selector: selector() }));
  const subject = {
    type,
    ...times(range),
    selector: state.idle && hidesIdle(type) ? selector('idle=~".*"') : selector(),
  };
  if (tab === "profile") return asked.profile.get(route("page/profile", subject));
  if (!baseline)
    return message("Select a range on the timeline, and press Use as baseline. Dragging with Shift does both.");
  if (!state.range || state.range === state.baseline)
    return message("Now select the range to compare with the baseline.");
  const view = await asked.comparison.get(route("page/comparison", { ...subject, ...times(baseline, "baseline_") }));
  const overlaps = range && baseline.start < range.end && range.start < baseline.end;
  const notes = overlaps ? ["the ranges overlap, which hides part of any change", ...view.notes] : view.notes;
  return { ...view, notes, summary: `Against ${format.range(baseline)}: ${view.summary}` };
}

/** @param {View} view */
function showView(view) {
  byId("summary").textContent = view.summary;
  showNotes("notes", view.notes);
  refill(byId("tables"), ...view.tables());
  showGraph(view.graph);
}

/**
 * The timeline of all that is shown, and the services of the selection.
 * @param {Choice} choice
 * @returns {Promise<Timeline[]>}
 */
async function timelinesOf({ source, shown, range }) {
  if (source.has_times && !shown) return [];
  const service = source.has_times ? state.service : "";
  const whole = asked.timeline.get(route("page/timeline", { ...times(shown), selector: state.selector, service }));
  const selected = () => asked.services.get(route("page/timeline", { ...times(range), selector: state.selector }));
  return Promise.all([whole, range === shown ? whole : selected()]);
}

/**
 * @param {Choice} choice
 * @returns {Promise<Findings | null>}
 */
async function findingsOf({ source, range }) {
  if (source.has_times && !source.span) return null;
  return asked.findings.get(route("page/findings", { ...times(range), selector: selector() }));
}

/** @param {unknown} error */
const explain = (error) => (error instanceof Error ? error.message : String(error));

async function render() {
  const turn = ++newest;
  /**
   * Dims a part until its answer is there. After a failure it shows the cause, and nothing stale.
   * @type {<T>(id: string, problemId: string, answer: Promise<T>, nothing: T, show: (answer: T) => void) => Promise<void>}
   */
  const fill = async (id, problemId, answer, nothing, show) => {
    byId(id).classList.add("loading");
    let problem = "";
    const found = await answer.catch((error) => {
      problem = explain(error);
      return nothing;
    });
    if (turn !== newest) return;
    byId(id).classList.remove("loading");
    byId(problemId).textContent = problem;
    show(found);
  };

  document.body.ariaBusy = "true";
  clearTimeout(poll);
  try {
    const source = await asked.source.get("page/source");
    if (turn !== newest) return;
    const choice = choose(source);
    byId("source-problem").textContent = source.problem;
    byId("layout").hidden = false;
    if (source.has_times) byId("sidebar").hidden = false;
    showControls(choice);
    byId("download").onclick = () => {
      const url = route("page/pprof", { type: choice.type, ...times(choice.range), selector: selector() });
      download(url, `${choice.type}.pb.gz`).catch((error) => (byId("view-problem").textContent = explain(error)));
    };
    await Promise.all([
      fill("chart", "timeline-problem", timelinesOf(choice), [], ([whole, selected]) => {
        byId("chart").hidden = !whole;
        if (whole && choice.shown) showTimeline(choice.shown, whole);
        showNotes("timeline-notes", whole?.notes ?? []);
        showServices(selected ?? null);
        byId("sidebar").hidden = !source.has_times && !state.service && !state.selector && !selected?.services.length;
      }),
      fill("content", "view-problem", viewOf(choice), message(""), showView),
      fill("findings", "findings-problem", findingsOf(choice), null, showFindings),
    ]);
    // Otherwise nothing is asked for unbidden: a forgotten tab costs the node nothing.
    if (turn === newest && source.is_live && !source.span) poll = setTimeout(reload, 1000);
  } catch (error) {
    if (turn !== newest) return;
    byId("source-problem").textContent = explain(error);
    byId("layout").hidden = true;
    byId("refresh").hidden = false;
  }
  if (turn === newest) document.body.ariaBusy = "false";
}

function reload(changes = {}) {
  for (const latest of Object.values(asked)) latest.forget();
  update(changes);
}

byId("refresh").onclick = () => reload({ end: "", range: "" });
startTheme(redraw);
onChange(render);
render();
