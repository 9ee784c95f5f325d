// Paints the rows of a flame graph that are in sight.

import { isDark } from "./theme.js";
import { ROOT } from "./tree.js";

/** @import { Tree } from "./tree.js" */

export const ROW = 19;
/** Frames narrower than this many pixels blend into strips. */
const NARROW = 2;
const PADDING = 4;
/** Brackets, and what ends a package or a namespace. A compiler's suffix, such as `.cold`, is no name of its own. */
const SIGNS = /[<([{]|[>)\]}]|::(?![{<])|\/|\.(?!\d|func\d|(?:so|cold|part|isra|constprop|llvm|lto_priv)\b)/g;

/** Hue, its spread and saturation for each kind of frame: a program's, the kernel's, a thread or service, a marker, and the reason of a wait. */
const KINDS = [
  [16, 30, 88],
  [192, 26, 62],
  [220, 0, 14],
  [262, 0, 34],
  [140, 0, 36],
];

/**
 * @param {Tree} tree
 * @param {number} node
 * @param {boolean} dark
 */
function colourOfKind(tree, node, dark) {
  const name = tree.frames.name[node];
  const [hue, spread, saturation] = KINDS[tree.frames.kinds[name]];
  const [turn, shade] = [(tree.nameHash[name] % 97) / 97, spread && (tree.nameHash[name] >>> 8) % 8];
  const light = dark ? 29 + shade : spread ? 72 + shade : 85;
  return `hsl(${hue + turn * spread} ${saturation * (dark ? 0.62 : 1)}% ${light}%)`;
}

/**
 * @param {number} growth From -1 for what is gone to 1 for what is new.
 * @param {boolean} dark
 */
function colourOfGrowth(growth, dark) {
  const strength = Math.min(1, 2 * Math.abs(growth));
  const light = dark ? 25 + 15 * strength : 89 - 19 * strength;
  return `hsl(${growth > 0 ? 2 : 212} ${strength * (dark ? 62 : 88)}% ${light}%)`;
}

/**
 * Shortens a name to `room` letters. Its packages and namespaces go first, as its neighbours often share them.
 * @param {string} name
 * @param {number} room
 */
function fit(name, room) {
  if (name.length <= room) return name;
  let [start, nesting] = [0, 0];
  for (const { 0: sign, index } of name.matchAll(SIGNS)) {
    if ("<([{".includes(sign)) nesting++;
    else if (">)]}".includes(sign)) nesting--;
    else if (nesting === 0 && name.length - start >= room) start = index + sign.length;
  }
  const rest = (start > 0 ? "…" : "") + name.slice(start);
  return rest.length > room ? `${name.slice(start, start + room - 1)}…` : rest;
}

/** The frames that are too narrow for a box. A pixel is as strong as they fill it, and any match shows. */
class Strips {
  /**
   * @param {number} firstRow
   * @param {number} lastRow
   * @param {number} width
   */
  constructor(firstRow, lastRow, width) {
    this.firstRow = firstRow;
    this.columns = Math.ceil(width) + NARROW;
    this.filled = new Float32Array((lastRow - firstRow + 1) * this.columns);
    this.found = new Uint8Array(this.filled.length);
  }

  /**
   * @param {number} row
   * @param {number} x
   * @param {number} span
   * @param {boolean} isFound
   */
  add(row, x, span, isFound) {
    const start = (row - this.firstRow) * this.columns;
    for (let pixel = Math.floor(x); pixel < x + span; pixel++) {
      this.filled[start + pixel] += Math.min(pixel + 1, x + span) - Math.max(pixel, x);
      if (isFound) this.found[start + pixel] = 1;
    }
  }

  /**
   * @param {CanvasRenderingContext2D} pen
   * @param {string} plain
   * @param {string} found
   */
  paint(pen, plain, found) {
    const shades = this.filled.map((share, at) => (this.found[at] ? -1 : Math.ceil(Math.min(1, share) * 4) / 4));
    for (let start = 0, end = 1; start < shades.length; start = end++) {
      while (end % this.columns !== 0 && shades[end] === shades[start]) end++;
      if (shades[start] === 0) continue;
      pen.fillStyle = shades[start] < 0 ? found : plain;
      pen.globalAlpha = Math.abs(shades[start]);
      pen.fillRect(
        start % this.columns,
        (this.firstRow + Math.floor(start / this.columns)) * ROW,
        end - start,
        ROW - 1,
      );
    }
  }
}

/**
 * @typedef {object} Scene
 * @property {Tree} tree
 * @property {number} zoom The node that fills the width.
 * @property {Uint8Array | null} marked For each name, whether the search found it.
 * @property {((node: number) => number) | undefined} growth Colours a comparison.
 */

/**
 * @param {HTMLCanvasElement} canvas
 * @param {Scene} scene
 * @param {{ top: number, width: number, height: number }} sight In CSS pixels.
 */
export function paint(canvas, { tree, zoom, marked, growth }, { top, width, height }) {
  canvas.style.height = `${height}px`;
  canvas.width = Math.round(width * devicePixelRatio);
  canvas.height = Math.round(height * devicePixelRatio);
  const pen = canvas.getContext("2d");
  if (!pen) return;
  pen.scale(devicePixelRatio, devicePixelRatio);
  pen.translate(0, -top);
  pen.font = `11px ${getComputedStyle(canvas).getPropertyValue("--code")}`;
  pen.textBaseline = "middle";

  const dark = isDark();
  const [ink, found, blend] = dark ? ["#f3f5f8", "#b02fa5", "#565e6b"] : ["#16191f", "#f58be8", "#c3c9d2"];
  const letter = pen.measureText("m").width;
  const { depth, name } = tree.frames;
  const [firstRow, lastRow] = [Math.floor(top / ROW), Math.floor((top + height) / ROW)];

  /** @type {(node: number, x: number, span: number) => void} */
  const box = (node, x, span) => {
    const [y, isFound] = [depth[node] * ROW, marked?.[name[node]]];
    pen.globalAlpha = !isFound && (marked || depth[node] < depth[zoom]) ? 0.5 : 1;
    pen.fillStyle = isFound ? found : growth ? colourOfGrowth(growth(node), dark) : colourOfKind(tree, node, dark);
    pen.fillRect(Math.round(x), y, Math.max(1, Math.round(x + span) - Math.round(x) - 1), ROW - 1);
    pen.globalAlpha = 1;
    const [room, text] = [Math.floor((span - 2 * PADDING) / letter), tree.name(node)];
    if (room < Math.min(3, text.length)) return;
    pen.fillStyle = ink;
    pen.fillText(fit(text, room), x + PADDING, y + ROW / 2, span - PADDING);
  };

  for (let node = zoom; node !== ROOT;) {
    node = tree.parent[node];
    box(node, 0, width);
  }
  const strips = new Strips(firstRow, lastRow, width);
  const scale = width / tree.width[zoom];
  for (let node = zoom; node < tree.end[zoom]; node++) {
    if (depth[node] < firstRow || depth[node] > lastRow) continue;
    const x = (tree.left[node] - tree.left[zoom]) * scale;
    const span = tree.width[node] * scale;
    if (span >= NARROW) box(node, x, span);
    else strips.add(depth[node], x, span, Boolean(marked?.[name[node]]));
  }
  strips.paint(pen, blend, found);
}
