// Hands the server's answers to the parts of the page, and recovers when the server was away.

import "./keys.js";
import { Refused, Unavailable, request, route } from "./api.js";
import { choose } from "./choice.js";
import { showControls } from "./controls.js";
import { byId, refill } from "./dom.js";
import { showFindings } from "./findings.js";
import { redraw, showGraph } from "./flame.js";
import { weight } from "./format.js";
import { showNotes, showProblem } from "./notes.js";
import { betweenClicks } from "./press.js";
import { showRange } from "./range.js";
import { showSelector } from "./selector.js";
import { showServices } from "./services.js";
import { follow, ignore, opened, state, update } from "./state.js";
import { startTheme } from "./theme.js";
import { overhang, showTimeline } from "./timeline.js";
import { meaningOf } from "./types.js";
import { downloadOf, findingsOf, forgetAnswers, labelsOf, sourceOf, timelinesOf, viewOf } from "./views.js";

/** @import { View } from "./answers.js" */
/** @import { Choice } from "./choice.js" */

const LONGEST_PAUSE_MS = 8000;

/** Counts the renderings, so that one that was overtaken changes nothing. */
let newest = 0;
let [timer, failures] = [0, 0];
let before = { ...state };

/** Another view gets the newest data. A search, a zoom or a selection leaves the time as it is. */
function wantsNewest() {
  const hasChanged = (/** @type {keyof typeof state} */ name) => state[name] !== before[name];
  const names = /** @type {const} */ (["tab", "type", "service", "selector", "last", "end", "range"]);
  const wants = state.range ? hasChanged("tab") && state.tab === "status" : names.some(hasChanged);
  before = { ...state };
  return wants;
}

/** A link that was cut short may have half a selector, which only the server can tell. */
async function checkLink() {
  if (!opened.isUnchecked) return;
  const { selector } = state;
  await request(route("page/source", { selector })).catch((error) => {
    if (!(error instanceof Refused && error.status === 400)) throw error;
    if (state.selector === selector) ignore("selector", error.message);
  });
  opened.isUnchecked = false;
}

/**
 * @param {View} view
 * @param {Choice} choice
 */
function showView({ summary, notes = [], hiddenIdle = 0, lead, graph, tables }, { tab, type, own }) {
  byId("meaning").textContent = graph && tab === "profile" ? `· ${meaningOf(type)}` : "";
  byId("summary").replaceChildren(summary);
  byId("idle-hidden").textContent = hiddenIdle > 0 ? `(${weight(hiddenIdle)} hidden)` : "";
  showNotes("notes", notes);
  refill(byId("lead"), ...(lead?.() ?? []));
  refill(byId("tables"), ...(tables?.(Boolean(own)) ?? []));
  showGraph(graph ?? null);
}

/** @param {unknown} error */
function explain(error) {
  // Any other is a bug of the page, whose stack belongs in the console.
  if (!(error instanceof Refused || error instanceof Unavailable || error instanceof DOMException)) reportError(error);
  return error instanceof Error ? error.message : String(error);
}

/**
 * @param {Choice} choice
 * @param {() => boolean} isCurrent
 */
async function showParts(choice, isCurrent) {
  /**
   * Dims a part until its answer is there. After a refusal it shows the cause, and nothing stale.
   * @type {<T>(id: string, answer: Promise<T>, nothing: T, show: (answer: T) => void) => Promise<T>}
   */
  const fill = async (id, answer, nothing, show) => {
    byId(id).classList.add("loading");
    let problem = null;
    const found = await answer.catch((error) => {
      if (error instanceof Unavailable) throw error;
      problem = explain(error);
      return nothing;
    });
    await betweenClicks();
    if (!isCurrent()) return found;
    byId(id).classList.remove("loading");
    showProblem(id, problem);
    show(found);
    return found;
  };
  const timelines = fill("chart", timelinesOf(choice), [], ([whole, selected]) => {
    byId("chart").hidden = !whole;
    if (whole && choice.shown) showTimeline(choice.shown, whole, Boolean(choice.idle));
    showNotes("timeline-notes", whole && choice.range ? [...whole.notes, ...overhang(choice.range, selected)] : []);
  });
  const view = fill("content", viewOf(choice), { summary: "" }, (found) => showView(found, choice));
  const findings = fill("findings", findingsOf(choice), null, showFindings);
  // The findings decide the order of the services, so their list waits for both.
  const services = fill("sidebar", Promise.all([timelines, findings]), [[], null], ([[, selected], found]) => {
    showServices(selected ?? null, found?.findings ?? []);
    const isNeeded = choice.source.has_times || state.service || state.selector || selected?.services.length;
    byId("sidebar").hidden = !isNeeded;
  });
  await Promise.all([view, services]);
}

/** @param {() => boolean} isCurrent */
async function showPage(isCurrent) {
  await checkLink();
  const source = await sourceOf(wantsNewest());
  await betweenClicks();
  if (!isCurrent()) return;
  const choice = choose(source);
  showProblem("source", source.problem);
  showProblem("download", null);
  showNotes("link-notes", opened.notes);
  byId("layout").hidden = false;
  if (source.has_times) byId("sidebar").hidden = false;
  showControls(choice);
  showRange(choice);
  showSelector(() => labelsOf(choice));
  byId("download").onclick = () => downloadOf(choice).catch((error) => showProblem("download", explain(error)));
  await showParts(choice, isCurrent);
  // Otherwise nothing is asked for unbidden: a forgotten tab costs the node nothing.
  if (isCurrent() && source.is_live && !source.span) timer = setTimeout(renderAnew, 1000);
}

async function render() {
  const turn = ++newest;
  document.body.ariaBusy = "true";
  clearTimeout(timer);
  const failure = await showPage(() => turn === newest).then(() => null, explain);
  if (turn !== newest) return;
  failures = failure === null ? 0 : failures + 1;
  showProblem("server", failure && `${failure}. The page keeps trying, and is out of date until then.`);
  document.body.classList.toggle("offline", failure !== null);
  if (failure !== null) timer = setTimeout(renderAnew, Math.min(500 * 2 ** failures, LONGEST_PAUSE_MS));
  document.body.ariaBusy = "false";
}

function renderAnew() {
  forgetAnswers();
  render();
}

byId("refresh").onclick = () => {
  forgetAnswers();
  update({ end: "", range: "" });
};
startTheme(redraw);
follow(render);
