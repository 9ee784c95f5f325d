// A click is lost if its target is replaced or moved while the button is down. So the page changes only between clicks.

/** In case the release goes unseen. */
const LONGEST_PRESS_MS = 3000;

let released = Promise.resolve();

addEventListener(
  "mousedown",
  ({ button, target }) => {
    // A menu takes the release for itself.
    if (button !== 0 || target instanceof HTMLSelectElement) return;
    released = new Promise((resolve) => {
      // The click follows the release within the same task.
      addEventListener("mouseup", () => setTimeout(resolve), { once: true, capture: true });
      setTimeout(resolve, LONGEST_PRESS_MS);
    });
  },
  { capture: true },
);

export const betweenClicks = () => released;
