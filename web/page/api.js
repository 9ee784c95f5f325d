// Requests to the server that sent the page, with its token if it wants one.

import { byId, typed } from "./dom.js";

const TOKEN = "sojourn-token";
/** The server is busy or stopping, or a proxy can't reach it. */
const PASSING = [429, 502, 503, 504];

/** A failure that may pass by itself. */
export class Unavailable extends Error {}

/** The server would refuse the same request again. */
export class Refused extends Error {
  /**
   * @param {string} message
   * @param {number} status
   */
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

/**
 * @param {Error} error Of a request or its body.
 * @returns {never}
 */
function lost(error) {
  throw error.name === "AbortError" ? error : new Unavailable("The server doesn't answer, and may have stopped");
}

/** @type {Promise<void> | null} */
let asking = null;

/** All the requests that were refused wait for the same answer. */
function askForToken(/** @type {boolean} */ wasWrong) {
  asking ??= new Promise((resolve) => {
    const [dialog, input] = [typed("login", HTMLDialogElement), typed("token", HTMLInputElement)];
    byId("login-problem").textContent = wasWrong ? "The agent refused that token. Check it, and try again." : "";
    dialog.onclose = () => {
      if (input.validity.valid) sessionStorage.setItem(TOKEN, input.value.trim());
      input.value = "";
      asking = null;
      resolve();
    };
    dialog.showModal();
  });
  return asking;
}

/**
 * The path is relative, so the page also works behind a proxy's prefix.
 * @param {string} path
 * @param {Record<string, string>} parameters
 */
export const route = (path, parameters = {}) => `${path}?${new URLSearchParams(parameters)}`;

/**
 * Fails with the server's own words.
 * @param {string} url
 * @param {AbortSignal} [signal]
 */
export async function request(url, signal) {
  for (;;) {
    const token = sessionStorage.getItem(TOKEN);
    const headers = new Headers(token ? { Authorization: `Bearer ${token}` } : {});
    const response = await fetch(url, { headers, signal, cache: "no-store" }).catch(lost);
    if (response.ok) return response;
    if (response.status !== 401) {
      const cause = (await response.text().catch(lost)).trim() || `HTTP ${response.status}`;
      throw PASSING.includes(response.status) ? new Unavailable(cause) : new Refused(cause, response.status);
    }
    if (token === sessionStorage.getItem(TOKEN)) await askForToken(token !== null);
  }
}

/**
 * The newest answer of one route. Asking the same again costs nothing, and asking something else cancels it.
 * @template Answer, Result
 */
export class Latest {
  /** @type {{ url: string, result: Promise<Result>, control: AbortController } | null} */
  #last = null;

  /** @param {(answer: Answer) => Result} prepare */
  constructor(prepare) {
    this.prepare = prepare;
  }

  /** @param {string} url */
  get(url) {
    if (this.#last?.url !== url) {
      this.forget();
      const control = new AbortController();
      const answer = request(url, control.signal).then((response) => response.json().catch(lost));
      const next = (this.#last = { url, control, result: answer.then(this.prepare) });
      next.result.catch((error) => {
        if (error instanceof Unavailable && this.#last === next) this.#last = null;
      });
    }
    return this.#last.result;
  }

  forget() {
    this.#last?.control.abort();
    this.#last = null;
  }
}

/**
 * A plain link couldn't carry the token.
 * @param {string} url
 * @param {string} name
 */
export async function download(url, name) {
  const link = document.createElement("a");
  link.href = URL.createObjectURL(await (await request(url)).blob());
  link.download = name;
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
}
