// The ways through a flame graph. A node is an index, and each comes before all that it calls.

/** @import { Frames } from "./answers.js" */

export const ROOT = 0;
/** The kind of a frame that says why the stacks below it wait. */
const REASON = 4;

/**
 * One step of FNV-1a.
 * @param {number} hash
 * @param {number} value
 */
const mix = (hash, value) => Math.imul(hash ^ value, 0x01000193) >>> 0;

/** @param {string} text */
function hashOf(text) {
  let hash = 0x811c9dc5;
  for (let at = 0; at < text.length; at++) hash = mix(hash, text.charCodeAt(at));
  return hash;
}

export class Tree {
  /**
   * @param {Frames} frames
   * @param {ArrayLike<number>} width Of each node, in any unit.
   */
  constructor(frames, width) {
    const { depth, name } = frames;
    const size = depth.length;
    this.frames = frames;
    this.width = width;
    this.left = new Float64Array(size);
    this.parent = new Uint32Array(size);
    /** The node after the last that it calls. */
    this.end = new Uint32Array(size).fill(size);
    this.nameHash = Uint32Array.from(frames.names, hashOf);
    /** Of the names that lead to it, which outlast a reload as its index doesn't. */
    this.pathHash = new Uint32Array(size);
    /** The same without a wait's reason. */
    this.callHash = new Uint32Array(size);

    const [path, nextLeft] = [[ROOT], [0]];
    for (let node = 1; node < size; node++) {
      while (path.length > depth[node]) this.end[/** @type {number} */ (path.pop())] = node;
      const level = path.length - 1;
      this.parent[node] = path[level];
      const [kind, callers] = [frames.kinds[name[node]], this.callHash[path[level]]];
      this.pathHash[node] = mix(this.pathHash[path[level]], this.nameHash[name[node]] + kind);
      this.callHash[node] = kind === REASON ? callers : mix(callers, this.nameHash[name[node]] + kind);
      this.left[node] = nextLeft[level + 1] = nextLeft[level];
      nextLeft[level] += width[node];
      path.push(node);
    }
  }

  /** @param {number} node */
  name(node) {
    return this.frames.names[this.frames.name[node]];
  }

  /** @param {number} node */
  id(node) {
    return node === ROOT ? "" : `${this.frames.depth[node]}-${this.pathHash[node].toString(36)}`;
  }

  /** The root, if no node has that id. An id that names no reason finds the first wait with its calls. */
  find(/** @type {string} */ id) {
    const [depth, hash] = [parseInt(id), parseInt(id.split("-")[1], 36)];
    const node = this.pathHash.findIndex((its, at) => its === hash && this.frames.depth[at] === depth);
    return node < 0 ? Math.max(this.callHash.indexOf(hash), ROOT) : node;
  }

  /** @param {number} node */
  children(node) {
    const children = [];
    for (let child = node + 1; child < this.end[node]; child = this.end[child]) children.push(child);
    return children;
  }

  /**
   * @param {number} outer
   * @param {number} node
   */
  holds(outer, node) {
    return outer <= node && node < this.end[outer];
  }

  /** The depth of the deepest node below it. */
  reach(/** @type {number} */ outer) {
    let deepest = 0;
    for (let node = outer; node < this.end[outer]; node++) deepest = Math.max(deepest, this.frames.depth[node]);
    return deepest;
  }

  /**
   * The node in a row at a place, while `outer` fills the graph. Null where there is none.
   * @param {number} outer
   * @param {number} depth
   * @param {number} share From 0 at the left edge to 1.
   */
  at(outer, depth, share) {
    const place = this.left[outer] + share * this.width[outer];
    let node = outer;
    while (this.frames.depth[node] > depth) node = this.parent[node];
    while (this.frames.depth[node] < depth) {
      const child = this.children(node).find((it) => this.left[it] <= place && place < this.left[it] + this.width[it]);
      if (child === undefined) return null;
      node = child;
    }
    return node;
  }

  /**
   * The next node in its row below `outer`, or itself at the row's end.
   * @param {number} outer
   * @param {number} node
   * @param {1 | -1} step
   */
  beside(outer, node, step) {
    for (let other = node + step; this.holds(outer, other); other += step) {
      if (this.frames.depth[other] === this.frames.depth[node]) return other;
    }
    return node;
  }

  /** Its widest child, or itself if it has none. */
  below(/** @type {number} */ node) {
    const children = this.children(node);
    return children.reduce((best, it) => (this.width[it] > this.width[best] ? it : best), children[0] ?? node);
  }

  /**
   * The nodes with a marked name, widest first. One below another is left out, so recursion counts once.
   * @param {Uint8Array} marked For each name.
   */
  matches(marked) {
    const found = [];
    for (let node = 1; node < this.end[ROOT];) {
      const isMatch = marked[this.frames.name[node]];
      if (isMatch) found.push(node);
      node = isMatch ? this.end[node] : node + 1;
    }
    return found.sort((a, b) => this.width[b] - this.width[a]);
  }
}
