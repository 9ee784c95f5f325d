// The view of an agent's status, or of a recording's manifest. It also shows the keys that it doesn't know.

import { age } from "./age.js";
import { make, withCode } from "./dom.js";
import * as format from "./format.js";
import { table } from "./table.js";
import { partsIn, verdict } from "./trust.js";

/** @import { Loss, Part, Source, View } from "./answers.js" */

const STATES = ["failed", "degraded", "ok", "off"];
const OWN_COLUMNS = ["name", "state", "reason", "cure"];
/** Their numbers are fractions. */
const SHARES = ["overhead", "observed", "stolen_share"];
/** The table of losses has these. */
const OF_LOSSES = ["lost", "execs"];
const FIRST_SECTIONS = ["signals", "exporters"];
const NAMES = new Map([
  ["gap_seconds", "time without data"],
  ["overhead", "CPU overhead in the last interval"],
  ["host", "in all, as a share of all CPUs"],
  ["busiest_cpu", "kernel hooks alone, on the busiest CPU"],
  ["observed", "share of the time observed"],
  ["stacks", "stacks taken"],
  ["stolen_share", "CPU time stolen by the hypervisor"],
  ["period_nanos", "sampling period"],
  ["cpu", "CPU"],
  ["queued_bytes", "queued"],
]);
/** @type {Record<Loss["weight"], [string, string]>} */
const WEIGHTS = { serious: ["failed", "matters"], minor: ["degraded", "minor"], negligible: ["off", "negligible"] };

/** @param {string} key */
const words = (key) => NAMES.get(key) ?? key.replace(/(_unix)?_(nanos|seconds)$/, "").replaceAll("_", " ");

/** @param {string} key */
const heading = (key) => words(key).replace(/^./, (first) => first.toUpperCase());

/** @param {Record<string, number>} ends How many stacks ended in each way. */
function describeStacks(ends) {
  const all = Object.values(ends).reduce((sum, count) => sum + count, 0);
  const cut = all - (ends.root ?? 0) - (ends.recovered ?? 0);
  return `${format.count(all)}, of which ${cut > 0 ? `${format.count(cut)} (${format.percent(cut, all)})` : "none"} truncated`;
}

/**
 * @param {string} key
 * @param {number} value
 * @param {boolean} isShare
 */
function number(key, value, isShare) {
  if (key.endsWith("unix_nanos")) return new Date(value / 1e6).toJSON() ?? String(value);
  if (key.endsWith("_nanos")) return format.weight(value);
  if (key.endsWith("_seconds")) return format.duration(value);
  if (key.endsWith("_bytes")) return format.weight(value, "bytes");
  return isShare ? format.percent(value, 1) : Number.isInteger(value) ? format.count(value) : String(value);
}

/**
 * @param {string} key
 * @param {unknown} value
 * @returns {string}
 */
function text(key, value, isShare = SHARES.includes(key)) {
  if (typeof value === "number") return number(key, value, isShare);
  if (!(value instanceof Object)) return String(value ?? "not measured");
  if (Array.isArray(value)) {
    return value.map((item) => text("", item)).join(value[0] instanceof Object ? "\n" : " ") || "none";
  }
  const pairs = Object.entries(value).filter(([, its]) => isShare || (its !== 0 && its?.length !== 0));
  if (key === "stacks") return pairs.map(([signal, ends]) => `${signal}: ${describeStacks(ends ?? {})}`).join("\n");
  const lines = pairs.map(
    ([name, its]) => `${key === "observed" ? name : `${words(name)}:`} ${text(name, its, isShare)}`,
  );
  return lines.join(key === "overhead" ? "\n" : ", ") || "none";
}

/** @param {Part} part */
function explain(part) {
  const { reason, cure } = part;
  const counts = text("", Object.fromEntries(Object.entries(part).filter(([key]) => !OWN_COLUMNS.includes(key))));
  const advice = cure ? `\nWhat to do: ${cure}` : "";
  const rest = make("span", "faint", counts === "none" ? "" : `\n${counts}`);
  return make("span", "", ...withCode(format.sentence(reason ?? "") + advice), rest);
}

/**
 * The worst come first.
 * @param {string} key
 * @param {Part[]} parts
 */
const partTable = (key, parts) =>
  table(
    [
      { heading: heading(key), style: "key", cell: (part) => part.name },
      { heading: "", style: "state", cell: ({ state }) => make("span", STATES.includes(state) ? state : "", state) },
      { heading: "", style: "prose", cell: explain },
    ],
    parts.toSorted((a, b) => STATES.indexOf(a.state) - STATES.indexOf(b.state)),
  );

/** @param {Source} source */
const lossTable = ({ losses, is_live }) =>
  table(
    [
      { heading: is_live ? "Lost since the agent started" : "Lost", style: "key", cell: (loss) => loss.cause },
      { heading: "", style: "state", cell: ({ weight }) => make("span", ...WEIGHTS[weight]) },
      { heading: "", style: "prose", cell: (loss) => format.sentence(loss.text) },
    ],
    losses,
  );

/**
 * @param {Source} source
 * @returns {View}
 */
export function statusView(source) {
  const status = source.status ?? {};
  const keys = [...new Set([...FIRST_SECTIONS, ...Object.keys(status)])].filter((key) => key in status);
  const hasParts = (/** @type {string} */ key) => partsIn(status[key]).length > 0;
  const facts = keys.filter((key) => !hasParts(key) && !OF_LOSSES.includes(key));
  facts.sort((a, b) => Number(a === "build_ids") - Number(b === "build_ids"));
  const tables = [
    ...(source.losses.length > 0 ? [lossTable(source)] : []),
    ...keys.filter(hasParts).map((key) => partTable(key, partsIn(status[key]))),
    table(
      [
        { heading: source.is_live ? "Agent" : "Recording", style: "key", cell: heading },
        { heading: "", style: "prose", cell: (key) => text(key, status[key]) },
      ],
      facts,
    ),
  ];
  const { text: sentence, style } = verdict(source);
  const checked = source.is_live ? [make("span", "faint", " Checked ", age(source.now), ".")] : [];
  return { summary: make("span", "", make("strong", `verdict ${style}`, sentence), ...checked), tables: () => tables };
}
