// Elements, made from text alone. Nothing on the page is ever parsed as markup.

/** @typedef {Node | string} Content */

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {string} className
 * @param {...Content} content
 */
export function make(tag, className = "", ...content) {
  const element = document.createElement(tag);
  if (className) element.className = className;
  element.append(...content);
  return element;
}

/**
 * @template {HTMLElement} Type
 * @param {string} id
 * @param {new () => Type} type
 * @returns {Type}
 */
export function typed(id, type) {
  const element = document.getElementById(id);
  if (!(element instanceof type)) throw new Error(`the page lacks #${id}`);
  return element;
}

/** @param {string} id */
export const byId = (id) => typed(id, HTMLElement);

/** What stands between backticks becomes code. */
export const withCode = (/** @type {string} */ text) =>
  text.split("`").map((part, nth) => (nth % 2 ? make("code", "", part) : part));

/** @param {HTMLElement} parent */
const controlsIn = (parent) => [...parent.querySelectorAll("a"), ...parent.querySelectorAll("button")];

/** @param {HTMLAnchorElement | HTMLButtonElement} control */
const keyOf = (control) => (control instanceof HTMLButtonElement ? control.value : control.dataset.key);

/**
 * Replaces buttons and links, and keeps the focus on the one with the same value or `data-key`.
 * @param {HTMLElement} parent
 * @param {...Content} content
 */
export function refill(parent, ...content) {
  const focused = controlsIn(parent).find((control) => control === document.activeElement);
  parent.replaceChildren(...content);
  const successor = focused && controlsIn(parent).find((control) => keyOf(control) === keyOf(focused));
  successor?.focus({ preventScroll: true });
}

/**
 * Handles the keys that `actions` names, unless they come with a modifier that the browser may want.
 * @param {HTMLElement} element
 * @param {Record<string, (event: KeyboardEvent) => unknown>} actions
 * @param {(event: KeyboardEvent) => boolean} applies
 */
export function onKeys(element, actions, applies = () => true) {
  element.addEventListener("keydown", (event) => {
    if (event.ctrlKey || event.metaKey || event.altKey || event.defaultPrevented) return;
    if (!Object.hasOwn(actions, event.key) || !applies(event)) return;
    event.preventDefault();
    actions[event.key](event);
  });
}

/**
 * Moves the focus along the buttons or links in `parent`, and gives the one that has it then.
 * @param {HTMLElement} parent
 * @param {number} step
 */
export function focusNext(parent, step) {
  const buttons = controlsIn(parent).filter((button) => !button.hidden);
  const at = buttons.findIndex((button) => button === document.activeElement);
  const next = buttons.at((at + step) % buttons.length);
  next?.focus();
  return next;
}
