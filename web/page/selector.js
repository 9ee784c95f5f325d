// The selector's box, which offers labels and their values as one types.

import { offers } from "./completion.js";
import { byId, make, onKeys, typed } from "./dom.js";
import { state, update } from "./state.js";

/** @import { Labels } from "./answers.js" */
/** @import { Offer } from "./completion.js" */

const [box, list] = [typed("selector", HTMLInputElement), byId("offers")];

/** @type {() => Promise<Labels>} */
let askForLabels = async () => ({});
/** @type {Offer[]} */
let offered = [];
let [active, shownSelector, newest] = [-1, "", 0];

/** @param {() => Promise<Labels>} labels Called only when someone types. */
export function showSelector(labels) {
  askForLabels = labels;
  // What is being typed stays.
  if (shownSelector !== state.selector) box.value = shownSelector = state.selector;
}

/** @param {number} at -1 for none. */
function activate(at) {
  active = at;
  [...list.children].forEach((option, nth) => (option.ariaSelected = String(nth === at)));
  list.children[at]?.scrollIntoView({ block: "nearest" });
  box.setAttribute("aria-activedescendant", list.children[at]?.id ?? "");
}

/** @param {Offer[]} next */
function showOffers(next) {
  newest++;
  offered = next;
  const options = next.map((offer, at) =>
    Object.assign(make("li", "", offer.label), { id: `offer-${at}`, role: "option", onclick: () => accept(offer) }),
  );
  list.replaceChildren(...options);
  list.hidden = next.length === 0;
  box.ariaExpanded = String(!list.hidden);
  activate(-1);
}

async function suggest() {
  const turn = ++newest;
  // The page's other requests say why the server fails.
  const labels = await askForLabels().catch(() => ({}));
  if (turn === newest) showOffers(offers(box.value, box.selectionStart ?? 0, labels));
}

function apply() {
  showOffers([]);
  if (box.value !== state.selector) update({ selector: (shownSelector = box.value), zoom: "" });
}

function cancel() {
  box.value = state.selector;
  box.blur();
}

/** @param {Offer} offer */
function accept({ text, caret, endsTerm }) {
  box.value = text;
  box.setSelectionRange(caret, caret);
  if (endsTerm) apply();
  else suggest();
}

/** @param {1 | -1} step */
function move(step) {
  if (offered.length === 0) suggest();
  else activate(active < 0 && step < 0 ? offered.length - 1 : (active + step) % offered.length);
}

box.onfocus = box.oninput = box.onclick = suggest;
box.onblur = apply;
// The box keeps the focus.
list.onmousedown = (/** @type {MouseEvent} */ event) => event.preventDefault();
onKeys(box, {
  ArrowDown: () => move(1),
  ArrowUp: () => move(-1),
  Enter: () => (active < 0 ? apply() : accept(offered[active])),
  Escape: () => (list.hidden ? cancel() : showOffers([])),
});
onKeys(box, { Tab: () => accept(offered[active]) }, () => active >= 0);
