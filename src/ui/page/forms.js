// Forms whose fields live in the page's address.

import { fill, h } from "./dom.js";
import { address } from "./format.js";

const MINUTE = "0000-00-00T00:00".length;

export const query = () => Object.fromEntries(new URLSearchParams(location.search));

/** @param {string} label @param {HTMLElement} control */
export const field = (label, control) => h("label", "field", h("span", {}, label), control);

/** A time is local in its field and UTC in the address, so that a link means the same to every reader. @param {Control} control */
const read = (control) =>
  control.type === "datetime-local" && control.value ? `${new Date(control.value).toISOString().slice(0, MINUTE)}Z` : control.value.trim();

/** @param {Control} control @param {string} value */
function write(control, value) {
  const time = new Date(control.type === "datetime-local" ? value : NaN);
  const local = time.getTime() - time.getTimezoneOffset() * 60_000;
  control.value = Number.isNaN(local) ? value : new Date(local).toISOString().slice(0, MINUTE);
}

/** Calls `changed` whenever the address changes, by the form or by paging. @param {() => void} changed @param {HTMLElement[]} fields */
export function filters(changed, ...fields) {
  const hint = h("p", { className: "hint", role: "status" });
  const form = h("form", { className: "filters", role: "search", onsubmit: (event) => event.preventDefault() }, fields, hint);
  const controls = [...form.querySelectorAll("input"), ...form.querySelectorAll("select")];
  const defaults = new Map(controls.map((control) => [control, control.value]));
  const load = () => defaults.forEach((value, control) => write(control, query()[control.name] ?? value));

  // A field that is half filled in has no value, and sends no input event.
  form.onkeyup = form.onchange = () =>
    fill(hint, controls.some((control) => control.validity.badInput) && "A field is not complete, so it is not used yet.");
  form.oninput = () => {
    history.replaceState(null, "", address(location.pathname, Object.fromEntries(controls.map((control) => [control.name, read(control)]))));
    changed();
  };
  addEventListener("popstate", () => {
    load();
    changed();
  });
  load();
  return form;
}

/** Links to another page of the same list. The document stays, and with it any files that were dropped. @param {Query} change @param {string} text */
export function pageLink(change, text) {
  const href = address(location.pathname, { ...query(), ...change });
  /** @param {MouseEvent} event */
  function onclick(event) {
    if (event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    history.pushState(null, "", href);
    dispatchEvent(new PopStateEvent("popstate"));
  }
  return h("a", { key: text, href, onclick }, text);
}
