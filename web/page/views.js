// Asks the server for what a choice calls for.

import { setClock } from "./age.js";
import { Latest, download, route } from "./api.js";
import { comparisonView } from "./comparison.js";
import * as format from "./format.js";
import { profileView } from "./profile.js";
import { slowestView } from "./slowest.js";
import { state } from "./state.js";
import { statusView } from "./status.js";
import { syscallsView } from "./syscalls.js";
import { writeTime } from "./times.js";

/** @import { Findings, Labels, Range, Source, Timeline, View } from "./answers.js" */
/** @import { Choice } from "./choice.js" */

/**
 * The result is null for a time in which nothing was recorded.
 * @template {{ has_data: boolean }} Answer
 * @param {(answer: Answer) => View} view
 */
const ifRecorded = (view) => new Latest((/** @type {Answer} */ answer) => (answer.has_data ? view(answer) : null));

const asked = {
  source: new Latest((/** @type {Source} */ answer) => (setClock(answer), answer)),
  timeline: new Latest((/** @type {Timeline} */ answer) => answer),
  services: new Latest((/** @type {Timeline} */ answer) => answer),
  findings: new Latest((/** @type {Findings} */ answer) => answer),
  findingsOfOne: new Latest((/** @type {Findings} */ answer) => answer),
  labels: new Latest((/** @type {Labels} */ answer) => answer),
  profile: ifRecorded(profileView),
  slowest: ifRecorded(slowestView),
  syscalls: ifRecorded(syscallsView),
  comparison: new Latest(comparisonView),
};

export function forgetAnswers() {
  for (const latest of Object.values(asked)) latest.forget();
}

/** @param {boolean} mustBeNew */
export function sourceOf(mustBeNew) {
  if (mustBeNew) asked.source.forget();
  return asked.source.get("page/source");
}

/** @param {Range | null} range */
const times = (range, prefix = "") =>
  range ? { [`${prefix}from`]: writeTime(range.start), [`${prefix}to`]: writeTime(range.end) } : {};

/** @param {Choice} choice */
const subjectOf = ({ type, range, idle, own }) => ({
  type,
  ...times(range),
  selector: state.selector,
  service: state.service,
  idle: String(idle ?? false),
  own: String(own ?? false),
});

/** @param {Choice} choice */
const isEmpty = ({ source }) => source.has_times && !source.span;

/**
 * @param {Choice} choice
 * @returns {Promise<View>}
 */
async function comparisonOf(choice) {
  const { range, baseline } = choice;
  if (!baseline) return { summary: "Select a time on the timeline and press Use as baseline, or drag with Shift." };
  if (!state.range || state.range === state.baseline) return { summary: "Now select the time to compare with it." };
  const parameters = { ...subjectOf(choice), ...times(baseline, "baseline_") };
  const view = await asked.comparison.get(route("page/comparison", parameters));
  const overlaps = range && baseline.start < range.end && range.start < baseline.end;
  const overlap = overlaps ? ["The two times overlap, which hides part of any change. Select times that don't."] : [];
  const summary = `Compared with ${format.range(baseline)}: ${view.summary}`;
  return { ...view, notes: [...overlap, ...(view.notes ?? [])], summary };
}

/**
 * @param {Choice} choice
 * @returns {Promise<View>}
 */
export async function viewOf(choice) {
  const { source, tab, type, range } = choice;
  if (tab === "status") return statusView(source);
  if (isEmpty(choice)) return { summary: source.is_live ? "Waiting for the first data…" : "This folder has no data." };
  if (tab === "compare") return comparisonOf(choice);
  const name = type === "syscalls" ? "syscalls" : type === "tail" ? "slowest" : "profile";
  const view = await asked[name].get(route(`page/${name}`, subjectOf(choice)));
  const when = range ? ` from ${format.range(range)}` : "";
  return (
    view ?? { summary: `No data then: nothing of this type was recorded${when}. Choose another time, or press Now.` }
  );
}

/**
 * The timeline of all that is shown, and that of the selection, which lists its services.
 * @param {Choice} choice
 * @returns {Promise<Timeline[]>}
 */
export async function timelinesOf(choice) {
  const { source, shown, range } = choice;
  if (isEmpty(choice)) return [];
  const service = source.has_times ? state.service : "";
  const whole = asked.timeline.get(route("page/timeline", { ...times(shown), selector: state.selector, service }));
  const selected = () => asked.services.get(route("page/timeline", { ...times(range), selector: state.selector }));
  return Promise.all([whole, range === shown ? whole : selected()]);
}

/**
 * Those of all services, for their list. If those are too many for the server, those of the chosen one.
 * @param {Choice} choice
 * @returns {Promise<Findings | null>}
 */
export async function findingsOf(choice) {
  if (isEmpty(choice)) return null;
  const [all, service] = [{ ...times(choice.range), selector: state.selector }, state.service];
  return asked.findings.get(route("page/findings", all)).catch((error) => {
    if (!service || error.name === "AbortError") throw error;
    return asked.findingsOfOne.get(route("page/findings", { ...all, service }));
  });
}

/** @param {Choice} choice */
export const labelsOf = ({ range }) =>
  asked.labels.get(route("page/labels", { ...times(range), service: state.service }));

/** @param {Choice} choice */
export const downloadOf = (choice) => download(route("page/pprof", subjectOf(choice)), `${choice.type}.pb.gz`);
