// What is wrong with each service. A finding leads to the stacks behind it.

import { byId, make, refill } from "./dom.js";
import { count } from "./format.js";
import { state, update } from "./state.js";

/** @import { Finding, Findings } from "./answers.js" */

const MOST_SHOWN = 5;

/** @param {Finding} finding */
function evidence({ service, reason, function: name }) {
  const search = name === null ? "" : `"${name}"`;
  if (reason === "errors") return { service, tab: "syscalls", search: "", zoom: "" };
  return { service, tab: "profile", type: reason === "cpu" ? "cpu" : "wall", search, zoom: "" };
}

/** @param {Finding} finding */
function entry(finding) {
  const words = finding.text.split("`").map((part, nth) => (nth % 2 ? make("code", "", part) : part));
  const button = make("button", "", ...(state.service ? [] : [make("strong", "", finding.service), " "]), ...words);
  button.value = `${finding.service} ${finding.text}`;
  button.onclick = () => update(evidence(finding));
  return make("li", "", button);
}

/** @param {Findings | null} answer */
export function showFindings(answer) {
  const { findings = [], healthy = [], notes = [] } = answer ?? {};
  refill(byId("finding-list"), ...findings.slice(0, MOST_SHOWN).map(entry));
  const remarks = [
    findings.length > MOST_SHOWN && `${count(findings.length - MOST_SHOWN)} lesser ones are left out.`,
    healthy.length > 0 && `No findings in ${healthy.length > 1 ? `${count(healthy.length)} services` : healthy[0]}.`,
    ...notes.map((note) => `Note: ${note}.`),
  ];
  byId("findings-rest").textContent = remarks.filter(Boolean).join(" ");
}
