// The flame graph's zoom, search, pointer and keys.

import { byId, make, onKeys, typed } from "./dom.js";
import { count, percent } from "./format.js";
import { ROW, paint } from "./paint.js";
import { matcher } from "./search.js";
import { state, update } from "./state.js";
import { ROOT } from "./tree.js";

/** @import { Tree } from "./tree.js" */

/**
 * @typedef {object} Graph
 * @property {Tree} tree
 * @property {(node: number) => string} describe
 * @property {(node: number) => number} [growth]
 */

const KERNEL = 1;
const [viewport, outline, tip] = [byId("flame"), byId("cursor"), byId("tip")];
const canvas = typed("canvas", HTMLCanvasElement);

/** @type {Graph | null} */
let graph = null;
/** @type {Uint8Array | null} */
let marked = null;
/** @type {number[]} */
let matches = [];
let [zoom, cursor, searched] = [ROOT, ROOT, ""];

export function redraw() {
  if (!graph || viewport.clientWidth === 0) return;
  const sight = { top: viewport.scrollTop, width: viewport.clientWidth, height: viewport.clientHeight };
  paint(canvas, { tree: graph.tree, zoom, marked, growth: graph.growth }, sight);
}

/** Shows it with the state's zoom and search, or hides the graph. */
export function showGraph(/** @type {Graph | null} */ next) {
  const isNew = next !== graph;
  graph = next;
  byId("graph").hidden = !graph;
  tip.hidden = true;
  if (!graph) {
    byId("matched").textContent = "";
    return;
  }
  const { tree } = graph;
  const isPicked = searched !== state.search && state.search.startsWith('"');
  if (isNew || searched !== state.search) search(tree);
  const wanted = state.zoom ? tree.find(state.zoom) : ROOT;
  const isZoomed = wanted !== zoom;
  zoom = wanted;
  byId("rows").style.height = `${(tree.reach(zoom) + 1) * ROW}px`;
  // A taller canvas would keep the rows from shrinking.
  canvas.style.height = "0";
  if (isNew || isZoomed) viewport.scrollTop = (tree.frames.depth[zoom] - 3) * ROW;
  // A link with a search, or a name picked from a finding or a table, leads to the widest match.
  if ((isNew || isPicked) && zoom === ROOT && matches.length > 0) moveCursor(matches[0]);
  else moveCursor(isNew || !(tree.holds(zoom, cursor) || tree.holds(cursor, zoom)) ? zoom : cursor, isZoomed);
  if (state.zoom && zoom === ROOT) byId("frame").textContent = "The frame that was zoomed in on isn't in this graph.";
  redraw();
}

/** @param {Tree} tree */
function search(tree) {
  const accepts = matcher((searched = state.search));
  marked = accepts && Uint8Array.from(tree.frames.names, (name, at) => Number(at !== ROOT && accepts(name)));
  matches = marked ? tree.matches(marked) : [];
  const share = percent(
    matches.reduce((sum, node) => sum + tree.width[node], 0),
    tree.width[ROOT],
  );
  const found = `${share} in ${count(matches.length)} ${matches.length === 1 ? "frame" : "frames"}`;
  byId("matched").textContent = !marked ? "" : matches.length > 0 ? found : "No match";
}

/**
 * @param {Graph} its
 * @param {number} node
 */
function label({ tree }, node) {
  return make("code", "", tree.frames.kinds[tree.frames.name[node]] === KERNEL ? "[k] " : "", tree.name(node));
}

/** @param {number} node */
function moveCursor(node, scrolls = true) {
  if (!graph) return;
  const { tree } = graph;
  cursor = node;
  const [left, width] = tree.holds(zoom, node)
    ? [tree.left[node] - tree.left[zoom], tree.width[node]]
    : [0, tree.width[zoom]];
  const top = tree.frames.depth[node] * ROW;
  Object.assign(outline.style, {
    left: `${(100 * left) / tree.width[zoom]}%`,
    width: `${(100 * width) / tree.width[zoom]}%`,
    top: `${top}px`,
    height: `${ROW - 1}px`,
  });
  outline.hidden = node === ROOT;
  if (scrolls) viewport.scrollTop = Math.min(top, Math.max(viewport.scrollTop, top + ROW - viewport.clientHeight));
  byId("frame").replaceChildren(`${graph.describe(node)} · `, label(graph, node));
}

/** @param {number} node */
function zoomTo(node) {
  if (!graph) return;
  cursor = node;
  update({ zoom: graph.tree.id(node) });
}

/** Goes to another match, and leaves a zoom that hides it. */
export function nextMatch(/** @type {1 | -1} */ step) {
  const at = matches.indexOf(cursor);
  const node = matches.at(at < 0 && step < 0 ? -1 : (at + step) % matches.length);
  if (!graph || node === undefined) return;
  viewport.focus();
  moveCursor(node);
  if (!graph.tree.holds(zoom, node)) update({ zoom: "" });
}

/** @param {MouseEvent} event */
function pointedAt(event) {
  const depth = Math.floor((Math.max(0, event.offsetY) + viewport.scrollTop) / ROW);
  return graph?.tree.at(zoom, depth, event.offsetX / canvas.clientWidth) ?? null;
}

canvas.onpointermove = (/** @type {PointerEvent} */ event) => {
  const node = pointedAt(event);
  tip.hidden = node === null;
  if (!graph || node === null) return;
  tip.replaceChildren(label(graph, node), graph.describe(node));
  const [x, y] = [event.clientX + 12, event.clientY + 18];
  tip.style.left = `${Math.max(0, Math.min(x, document.body.clientWidth - tip.offsetWidth - 8))}px`;
  tip.style.top = `${y + tip.offsetHeight > innerHeight ? y - tip.offsetHeight - 28 : y}px`;
};
canvas.onpointerleave = () => (tip.hidden = true);
canvas.onclick = (/** @type {MouseEvent} */ event) => {
  const node = pointedAt(event);
  if (node !== null) zoomTo(node);
};
viewport.onscroll = redraw;
new ResizeObserver(redraw).observe(viewport);

/** @param {(tree: Tree) => number} find */
const go = (find) => () => graph && moveCursor(find(graph.tree));

/** Above the zoomed frame, only the way to it is drawn. */
function downward(/** @type {Tree} */ tree) {
  const depth = tree.frames.depth[cursor];
  return tree.holds(zoom, cursor) ? tree.below(cursor) : (tree.at(zoom, depth + 1, 0) ?? cursor);
}

onKeys(viewport, {
  ArrowUp: go((tree) => tree.parent[cursor]),
  ArrowDown: go(downward),
  ArrowLeft: go((tree) => (tree.holds(zoom, cursor) ? tree.beside(zoom, cursor, -1) : cursor)),
  ArrowRight: go((tree) => (tree.holds(zoom, cursor) ? tree.beside(zoom, cursor, 1) : cursor)),
  Home: go(() => zoom),
  Enter: () => zoomTo(cursor),
  Escape: () => update(state.zoom ? { zoom: "" } : { search: "" }),
});
