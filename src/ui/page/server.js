// Calls to `sandpool ui`, and what to show when they fail.

import { empty, fill, h, loading } from "./dom.js";

const DEADLINE = 100_000;

/** Returns the session key, which only pages on this very port can read. */
export const key = () => localStorage.getItem("key") ?? "";

export class Failure extends Error {
  /** @param {number} status 0 if there was no answer. @param {string} message */
  constructor(status, message) {
    super(message || "sandpool ui does not answer; see whether it still runs");
    this.status = status;
  }
}

/** @param {unknown} error */
export function reason(error) {
  const text = (error instanceof Error ? error.message : String(error)).replace(/^Kubernetes answered \d+: /, "");
  return /^(sandpool|\S*\.)/.test(text) ? text : text.charAt(0).toUpperCase() + text.slice(1);
}

/** @param {string} path @param {unknown} [body] With a body, the request is a POST. */
export async function request(path, body) {
  const headers = { "sandpool-key": key(), "content-type": "application/json" };
  const sent = body === undefined ? {} : { method: "POST", body: JSON.stringify(body) };
  const answer = await fetch(`/api${path}`, { headers, signal: AbortSignal.timeout(DEADLINE), ...sent }).catch(() => {
    throw new Failure(0, "");
  });
  if (!answer.ok) throw new Failure(answer.status, await answer.text());
  return answer;
}

/** @template T @param {string} path @param {unknown} [body] @returns {Promise<T>} */
export const ask = async (path, body) => (await request(path, body)).json();

/** @param {number} milliseconds */
export const pause = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));

/** @param {unknown} error */
const isOutage = (error) => !(error instanceof Failure) || [0, 429, 500, 502, 503, 504].includes(error.status);

/** @param {unknown} [error] */
function showConnection(error) {
  const banner = /** @type {HTMLElement} */ (document.getElementById("lost"));
  const text = error ? `Connection lost, still trying. ${reason(error)}` : "";
  if (banner.textContent !== text) banner.textContent = text;
  banner.hidden = !error;
}

/** @param {unknown} error */
function refusal(error) {
  /** @type {Record<number, string>} */
  const titles = { 401: "Locked", 403: "Your role does not allow this", 404: "Not found", 422: "Not yet" };
  return empty((error instanceof Failure && titles[error.status]) || "That did not work", reason(error));
}

/** Asks until there is an answer or a refusal. @template T @param {string} path @returns {Promise<T>} */
export async function insist(path) {
  for (;;) {
    try {
      const answer = await ask(path);
      showConnection();
      return answer;
    } catch (error) {
      showConnection(isOutage(error) && error);
      if (!isOutage(error)) throw error;
      await pause(1000);
    }
  }
}

/**
 * Shows `content` once there is an answer, and a refusal in its place. Through an outage, the last answer stays.
 * @template T @param {() => string} path @param {HTMLElement} content @param {(answer: T) => void} show
 * @param {number} [interval] Without an interval, the server is asked only at first and on `refresh`.
 */
export function live(path, content, show, interval) {
  const element = h("div", "region", loading());
  let latest = 0;
  async function refresh() {
    const turn = ++latest;
    const outcome = await ask(path()).then((answer) => ({ answer, error: null }), (error) => ({ answer: null, error }));
    if (turn !== latest) return;
    const isLost = outcome.error && isOutage(outcome.error);
    showConnection(isLost && outcome.error);
    if (!outcome.error) {
      show(outcome.answer);
      if (!content.parentNode) fill(element, content);
    } else if (!isLost) {
      fill(element, refusal(outcome.error));
    }
    if (!interval && !isLost) return;
    do await pause(interval ?? 1000);
    while (document.hidden);
    if (turn === latest) void refresh();
  }
  void refresh();
  return { element, refresh };
}
