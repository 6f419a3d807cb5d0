// Calls to `sandpool ui`, and what to show when they fail.

import { h, patch, pointerAtRest } from "./dom.js";
import { sentence, withLocalTimes } from "./format.js";
import { empty, loading } from "./widgets.js";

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
export const reason = (error) => sentence(error instanceof Error ? error.message : String(error));

/** @param {string} path @param {unknown} [body] With a body, the request is a POST. */
async function request(path, body, deadline = DEADLINE) {
  const headers = { "sandpool-key": key(), "content-type": "application/json" };
  const sent = body === undefined ? {} : { method: "POST", body: JSON.stringify(body) };
  const answer = await fetch(`/api${path}`, { headers, signal: AbortSignal.timeout(deadline), ...sent }).catch(() => {
    throw new Failure(0, "");
  });
  if (!answer.ok) throw new Failure(answer.status, await answer.text());
  return answer;
}

/** @template T @param {string} path @param {unknown} [body] @param {number} [deadline] @returns {Promise<T>} */
export async function ask(path, body, deadline) {
  const answer = await request(path, body, deadline);
  return answer.json().catch(() => {
    throw new Failure(0, "the answer was cut off or damaged");
  });
}

/** Fetches an image. Its type is set here, whatever the file is, so that it can never be shown as a page. @param {string} path */
export const picture = async (path) =>
  URL.createObjectURL(new Blob([await (await request(path)).arrayBuffer()], { type: "image/png" }));

/** @param {number} milliseconds */
export const pause = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));

/** @param {unknown} error */
const isOutage = (error) => error instanceof Failure && [0, 429, 500, 502, 503, 504].includes(error.status);

/** @type {Map<unknown, unknown>} Each part of the page that is getting no answer, with its error. */
const outages = new Map();

/** @param {unknown} part @param {unknown} [error] */
function noteOutcome(part, error) {
  if (isOutage(error)) outages.set(part, error);
  else outages.delete(part);
  const [banner, [first]] = [/** @type {HTMLElement} */ (document.getElementById("lost")), outages.values()];
  patch(banner, first !== undefined && `Connection lost, still trying. ${reason(first)}`);
  banner.hidden = first === undefined;
}

/** @param {unknown} error */
function refusal(error) {
  /** @type {Record<number, string>} */
  const titles = { 401: "Locked", 403: "Your role does not allow this", 404: "Not found", 422: "No advice" };
  return empty((error instanceof Failure && titles[error.status]) || "That did not work", withLocalTimes(reason(error)));
}

/** Asks until there is an answer or a refusal. @template T @param {string} path @returns {Promise<T>} */
export async function insist(path) {
  for (; ; await pause(1000)) {
    try {
      const answer = await ask(path);
      noteOutcome(path);
      return answer;
    } catch (error) {
      noteOutcome(path, error);
      if (!isOutage(error)) throw error;
    }
  }
}

/**
 * Draws the server's answer, or its refusal. Through an outage, the last answer stays, under a banner.
 * @template T @param {() => string} path @param {(answer: T) => Child} draw
 * @param {number} [interval] Without an interval, the server is asked only at first, and when the question changes.
 */
export function live(path, draw, interval) {
  const element = h("div", "region");
  let latest = 0;

  /** Asks again, and keeps the old answer meanwhile. */
  async function update() {
    const turn = ++latest;
    const { answer, error } = await ask(path()).then((found) => ({ answer: found, error: null }), (why) => ({ answer: null, error: why }));
    await pointerAtRest();
    if (turn !== latest) return;
    noteOutcome(element, error);
    if (!isOutage(error)) patch(element, error ? refusal(error) : draw(answer));
    if (!interval && !isOutage(error)) return;
    do await pause(interval ?? 1000);
    while (document.hidden);
    if (turn === latest && element.isConnected) void update();
    else if (turn === latest) noteOutcome(element);
  }

  /** Asks a new question. The old answer goes at once, so that it cannot pass for the new one. */
  function refresh() {
    patch(element, loading());
    void update();
  }
  refresh();
  return { element, refresh, update };
}
