// Tables that can be sorted and searched.

import { make } from "./dom.js";
import { count, percent } from "./format.js";
import { matcher } from "./search.js";
import { state, update } from "./state.js";

/** @import { Content } from "./dom.js" */

const MOST_ROWS = 100;
/** The host and folders of a Go package, which would push the function out of sight. */
const GO_PATH = /^[\w-]+\.[\w./-]+\//;

/**
 * @template Row
 * @typedef {object} Field
 * @property {Content} heading
 * @property {string} [title] What its heading means.
 * @property {string} style The class of its cells.
 * @property {(row: Row) => Content} cell
 * @property {[string, (row: Row) => number]} [order] Its name in a link, and what it sorts by, largest first.
 */

/**
 * @template Row
 * @param {Field<Row>[]} fields
 * @param {Row[]} rows
 * @param {Field<Row>} [sorted]
 */
export function table(fields, rows, sorted) {
  const headings = fields.map((field) => {
    const heading = make("th", field.style, field.heading);
    Object.assign(heading, { scope: "col", title: field.title ?? "" });
    if (field.order) {
      const button = make("button", "", field.heading);
      button.value = field.order[0];
      button.onclick = () => update({ sort: button.value }, { isSmallStep: true });
      heading.replaceChildren(button);
    }
    if (field === sorted) heading.ariaSort = "descending";
    return heading;
  });
  const lines = rows.map((row) => make("tr", "", ...fields.map(({ style, cell }) => make("td", style, cell(row)))));
  return make("table", "", make("thead", "", make("tr", "", ...headings)), make("tbody", "", ...lines));
}

/** @param {number} all */
function noMatch(all) {
  const clear = make("button", "", "Clear the search");
  clear.onclick = () => update({ search: "" });
  return make("p", "", `None of the ${count(all)} rows matches ${state.search}. `, clear);
}

/**
 * The first rows that the search finds.
 * @template Row
 * @param {Field<Row>[]} fields
 * @param {{ rows: Row[], more: number }} answer `more` is how many the server left out.
 * @param {object} options
 * @param {(row: Row) => string[]} options.terms What the search looks at.
 * @param {string} [options.order] Unless the state has another.
 * @param {number} [options.most]
 * @returns {Content[]}
 */
export function searchable(fields, { rows, more }, { terms, order = "", most = MOST_ROWS }) {
  const named = (/** @type {string} */ name) => fields.find((field) => field.order?.[0] === name);
  const [accepts, sorted] = [matcher(state.search), named(state.sort) ?? named(order)];
  const found = rows.filter((row) => !accepts || terms(row).some(accepts));
  const rank = sorted?.order?.[1];
  if (rank) found.sort((a, b) => rank(b) - rank(a));
  const unsent = `${count(more)} smaller rows were not loaded. Choose a service, or use sojourn report.`;
  const rest = make("p", "faint", more > 0 ? unsent : "");
  if (accepts && found.length === 0) return [noMatch(rows.length), rest];
  const [first, expand] = [
    table(fields, found.slice(0, most), sorted),
    make("button", "", `Show all ${count(found.length)} rows`),
  ];
  expand.onclick = () => {
    first.replaceWith(table(fields, found, sorted));
    expand.remove();
  };
  if (found.length > most) rest.prepend(expand, " ");
  return [first, rest];
}

/**
 * @param {number} part
 * @param {number} whole
 */
export function share(part, whole) {
  const cell = make("span", "share", percent(part, whole));
  cell.style.setProperty("--share", `${whole > 0 ? (100 * part) / whole : 0}%`);
  return cell;
}

/**
 * It searches for a whole name, and when pressed again ends that search.
 * @param {string} name
 * @param {...Content} content
 */
export function searchButton(name, ...content) {
  const [button, search] = [make("button", "", ...content), `"${name}"`];
  button.value = button.title = name;
  button.onclick = () => update({ search: state.search === search ? "" : search });
  return button;
}

/** With perf's `[k]` or `[.]`, if it is known whether the function is the kernel's. */
export function functionName(/** @type {{ name: string, is_kernel?: boolean }} */ { name, is_kernel }) {
  const mark = is_kernel === undefined ? "" : is_kernel ? "[k] " : "[.] ";
  const button = searchButton(name, make("span", "faint", mark), name.replace(GO_PATH, "…/"));
  button.className = "function";
  return button;
}
