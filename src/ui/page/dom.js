// Making elements. Strings only ever become text nodes, and the page's policy forbids every way to parse one as markup.

/** Spells out characters that reorder or hide text, so that a name cannot pose as another. @param {string} text */
const visible = (text) =>
  text.replace(/(?![\t\r\n])[\p{Cc}\p{Bidi_Control}]/gu, (c) => `\\u${c.charCodeAt(0).toString(16).padStart(4, "0")}`);

/** @param {Child} child @returns {(Node | string)[]} */
function nodes(child) {
  if (Array.isArray(child)) return child.flatMap(nodes);
  if (child === false || child === null || child === undefined) return [];
  return [child instanceof Node ? child : visible(String(child))];
}

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag @param {Partial<HTMLElementTagNameMap[Tag]> | string} properties A string is the class.
 * @param {Child[]} children
 */
export function h(tag, properties = {}, ...children) {
  const element = document.createElement(tag);
  Object.assign(element, typeof properties === "string" ? { className: properties } : properties);
  element.append(...nodes(children));
  return element;
}

/** Replaces what is in an element, and leaves the keyboard's focus in the same place. @param {Element} element @param {Child} content */
export function fill(element, content) {
  const stops = () => [...element.querySelectorAll("a, button")];
  const focused = document.activeElement ? stops().indexOf(document.activeElement) : -1;
  element.replaceChildren(...nodes(content));
  const stop = stops()[focused];
  if (stop instanceof HTMLElement) stop.focus({ preventScroll: true });
}

/** An element that is drawn again only when its data has changed. @template T @param {(data: T) => Child} draw */
export function region(draw) {
  const element = h("div", "region");
  let drawn = "";
  /** @param {T} data */
  function show(data) {
    const latest = JSON.stringify([data]);
    if (latest !== drawn) fill(element, draw(data));
    drawn = latest;
  }
  return { element, show };
}

/** @template {HTMLElement} E @param {E} element @param {number} share The element's length, from 0 to 1, for the style sheet. */
export function sized(element, share) {
  element.style.setProperty("--share", String(share || 0));
  return element;
}

/** @param {string} path @param {Record<string, string | number>} query */
export const address = (path, query) =>
  `${path}?${new URLSearchParams(Object.entries(query).map(([name, value]) => [name, String(value)]))}`;

/** @param {string} href @param {Child} text */
export const link = (href, text) => h("a", { href }, text);

/** @param {string} label @param {HTMLElement} control */
export const field = (label, control) => h("label", "field", h("span", {}, label), control);

/** A state has a word and a sign, as well as a colour. @param {string} state @param {string} [text] */
export const badge = (state, text = state) => h("span", `badge ${state.toLowerCase()}`, text);

/** @param {"bad" | "warning" | "plain"} tone @param {Child[]} text */
export const notice = (tone, ...text) => h("p", `notice ${tone}`, h("span", {}, text));

/** @param {string} title @param {Child[]} text */
export const empty = (title, ...text) => h("div", "empty", h("strong", {}, title), h("p", {}, text));

export const loading = () => h("p", { className: "empty", role: "status" }, "Loading…");

/** @param {string[]} headings @param {Child[][]} rows */
export function table(headings, rows) {
  const head = h("thead", {}, h("tr", {}, headings.map((heading) => h("th", { scope: "col" }, heading))));
  const body = h("tbody", {}, rows.map((row) => h("tr", {}, row.map((cell) => h("td", {}, cell ?? "–")))));
  return h("div", "scrolls", h("table", {}, head, body));
}

/** @param {[string, Child][]} figures */
export const stats = (figures) =>
  h("dl", "stats", figures.map(([name, value]) => h("div", {}, h("dt", {}, name), h("dd", {}, value))));

/** @param {string | number} time */
export const moment = (time) => new Date(time).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "medium" });

/** @param {number} seconds */
export function duration(seconds) {
  if (seconds < 10) return `${Number(Math.max(seconds, 0).toFixed(1))} s`;
  if (seconds < 120) return `${Math.round(seconds)} s`;
  return seconds < 7200 ? `${Math.round(seconds / 60)} min` : `${(seconds / 3600).toFixed(1)} h`;
}

/** @param {number} bytes */
export function size(bytes) {
  const power = Math.min(Math.floor(Math.log2(bytes || 1) / 10), 4);
  return `${Number((bytes / 1024 ** power).toFixed(1))} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

/** A form whose fields live in the page's address. @param {() => void} changed @param {HTMLElement[]} fields */
export function filters(changed, ...fields) {
  const form = h("form", { className: "filters", role: "search", onsubmit: (event) => event.preventDefault() }, fields);
  for (const [name, value] of new URLSearchParams(location.search)) {
    const control = form.elements.namedItem(name);
    if (control instanceof HTMLInputElement || control instanceof HTMLSelectElement) control.value = value;
  }
  form.oninput = () => {
    const given = [...new FormData(form)].map(([name, value]) => [name, String(value).trim()]);
    history.replaceState(null, "", `?${new URLSearchParams(given.filter(([, value]) => value))}`);
    changed();
  };
  return form;
}
