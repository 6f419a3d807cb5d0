// The pieces that all pages are made of.

import { fill, h } from "./dom.js";
import { address, sentence, spelledOutName } from "./format.js";

/** @param {string} href @param {Child} text */
export const link = (href, text) => h("a", { href }, text);

/** Links to one run. Its uid tells it from any later job of the same name. @param {string} namespace @param {string} job @param {string | undefined} uid @param {Child} text */
export const runLink = (namespace, job, uid, text) => link(address(`/jobs/${namespace}/${job}`, { uid }), text);

/** Shows a name that a sample may have chosen. It wraps and is never cut, since its end matters most. @param {string} text */
export const hostileName = (text) => h("span", "name", spelledOutName(text));

/** A state has a word and a sign, as well as a colour. @param {string} state @param {string} [text] */
export const badge = (state, text = state) => h("span", `badge ${state.toLowerCase()}`, text);

/** @param {"bad" | "warning" | "plain" | "good"} tone @param {Child[]} text */
export const notice = (tone, ...text) => h("p", `notice ${tone}`, h("span", {}, text));

/** @param {string | null} warning */
export const staleNotice = (warning) => warning && notice("bad", sentence(warning));

/** @param {string} title @param {Child[]} text */
export const empty = (title, ...text) => h("div", "empty", h("strong", {}, title), h("p", {}, text));

export const loading = () => h("p", { className: "empty", role: "status" }, "Loading…");

/** @param {string} title @param {Child[]} content */
export const card = (title, ...content) => h("section", { key: title, className: "card" }, h("h2", {}, title), content);

/** @param {string[]} headings @param {Row[]} rows */
export function table(headings, rows) {
  const head = h("thead", {}, h("tr", {}, headings.map((heading) => h("th", { scope: "col" }, heading))));
  const body = h("tbody", {}, rows.map(({ key, cells }) => h("tr", { key }, cells.map((cell) => h("td", {}, cell ?? "–")))));
  return h("div", { key: headings.join(), className: "scrolls" }, h("table", {}, head, body));
}

/** Lists the named values that are set. @param {"figures" | "facts"} className @param {[string, Child][]} values */
export const namedValues = (className, values) =>
  h("dl", className, values.map(([name, value]) => (value || value === 0) && h("div", { key: name }, h("dt", {}, name), h("dd", {}, value))));

/** Opens a dialog, and removes it once it is closed. @param {string} title @param {string} className @param {(close: () => void) => Child} draw */
export function openDialog(title, className, draw) {
  const dialog = h("dialog", { ariaLabel: title, className, onclose: () => dialog.remove() });
  fill(dialog, draw(() => dialog.close()));
  document.body.append(dialog);
  dialog.showModal();
}

/** Shows something as large as the window allows. @param {string} title @param {Child} content */
export const showLarge = (title, content) =>
  openDialog(title, "large", (close) =>
    h("div", "region", h("div", "heading", h("h2", {}, title), h("button", { className: "end", onclick: close }, "Close")), content));
