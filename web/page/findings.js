// What is wrong with each service. A finding is a link to its evidence.

import { byId, focusNext, make, onKeys, refill, withCode } from "./dom.js";
import { count } from "./format.js";
import { showNotes } from "./notes.js";
import { fragment, state, update } from "./state.js";
import { nameOf } from "./types.js";

/** @import { Finding, Findings } from "./answers.js" */

/** More would push the profile out of sight. */
const FIRST_SHOWN = 5;

const [list, more] = [byId("finding-list"), byId("more-findings")];

/** @type {Findings | null} */
let shown = null;
let isExpanded = false;

/** @param {Finding} finding */
function evidence({ service, type, subject, needs_idle }) {
  const search = subject === null ? "" : `"${subject}"`;
  // A finding without a function lies in the runtime or the kernel, which folding would hide.
  const settings = { own: subject === null ? "" : "1", idle: needs_idle ? "1" : "" };
  return { service, tab: "profile", type, search, zoom: "", sort: "", ...settings };
}

/** @param {Finding} finding */
function entry(finding) {
  const words = withCode(finding.text);
  const service = state.service ? [] : [make("strong", "", finding.service), " "];
  const link = make("a", "", make("span", "", ...service, ...words), make("span", "lead", `${nameOf(finding.type)} →`));
  link.href = fragment(evidence(finding));
  link.ariaCurrent = String(link.hash === fragment());
  link.dataset.key = [finding.service, finding.type, finding.subject].join();
  link.onclick = async (/** @type {MouseEvent} */ event) => {
    if (event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    isExpanded = false;
    await update(evidence(finding));
    (byId("graph").hidden ? byId("tables") : byId("flame")).scrollIntoView({ block: "nearest" });
  };
  return make("li", "", link);
}

/**
 * @param {Finding[]} findings
 * @param {string[]} healthy
 */
function remark(findings, healthy) {
  if (healthy.length === 0) return "";
  if (findings.length > 0)
    return `${count(healthy.length)} other ${healthy.length > 1 ? "services have" : "service has"} none.`;
  return `No findings in ${healthy.length > 1 ? `${count(healthy.length)} services` : healthy[0]} during this time.`;
}

/** Each service's most important comes before any second one, so that one service can't hide the others. */
function leadersFirst(/** @type {Finding[]} */ findings) {
  const seen = new Set();
  const leaders = findings.filter(({ service }) => !seen.has(service) && seen.add(service));
  return [...new Set([...leaders, ...findings])];
}

/** Shows those of the chosen service, or of all. */
export function showFindings(/** @type {Findings | null} */ answer) {
  shown = answer;
  const isChosen = (/** @type {string} */ service) => !state.service || service === state.service;
  const findings = leadersFirst(answer?.findings.filter(({ service }) => isChosen(service)) ?? []);
  const healthy = answer?.healthy.filter(isChosen) ?? [];
  byId("findings").hidden = findings.length + healthy.length === 0;
  byId("findings-title").hidden = findings.length === 0;
  byId("findings-title").textContent = state.service ? `Findings in ${state.service}` : "Findings";
  byId("findings-rest").textContent = remark(findings, healthy);
  refill(list, ...findings.slice(0, isExpanded ? undefined : FIRST_SHOWN).map(entry));
  more.hidden = findings.length <= FIRST_SHOWN;
  more.textContent = isExpanded ? `Show the first ${FIRST_SHOWN}` : `Show all ${count(findings.length)}`;
  showNotes("findings-notes", answer && !byId("findings").hidden ? answer.notes : []);
}

more.onclick = () => {
  isExpanded = !isExpanded;
  showFindings(shown);
};
onKeys(list, { ArrowDown: () => focusNext(list, 1), ArrowUp: () => focusNext(list, -1) });
