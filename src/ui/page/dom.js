// Making and updating elements. Strings only ever become text nodes, and the page's policy forbids every way to parse one as markup.

import { spelledOut } from "./format.js";

/** @type {WeakMap<Node, {identity: string, properties: Record<string, unknown>}>} What each element was drawn with. */
const drawings = new WeakMap();
/** @type {WeakMap<Node, {make: () => Widget<any>, data: unknown}>} The places that stand for widgets. */
const placeholders = new WeakMap();
/** @type {WeakMap<Node, Widget<any>>} */
const widgets = new WeakMap();
/** A redraw waits this long for a pressed button, since the press may be a drag that goes on. */
const LONGEST_CLICK = 1500;

/** @param {Child} child @returns {Node[]} */
function nodes(child) {
  if (Array.isArray(child)) return child.flatMap(nodes);
  if (child === false || child === null || child === undefined || child === "") return [];
  return [child instanceof Node ? child : new Text(spelledOut(String(child)))];
}

/** @param {HTMLElement} element @param {Record<string, unknown>} properties */
function assign(element, properties) {
  const before = drawings.get(element)?.properties ?? {};
  for (const [name, value] of Object.entries(properties)) {
    if (name === "key" || value === before[name]) continue;
    if (name === "share") element.style.setProperty("--share", String(value || 0));
    else Reflect.set(element, name, value);
  }
  const identity = [element.tagName, properties.key ?? properties.className, ...Object.keys(properties)].join();
  drawings.set(element, { identity, properties });
}

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag @param {Partial<HTMLElementTagNameMap[Tag]> & Extras | string} properties A string is the class.
 * @param {Child[]} children
 */
export function h(tag, properties = {}, ...children) {
  const element = document.createElement(tag);
  assign(element, typeof properties === "string" ? { className: properties } : properties);
  element.append(...nodes(children));
  return element;
}

/** Replaces what is in an element. @param {Element} element @param {Child} content */
export const fill = (element, content) => element.replaceChildren(...nodes(content));

/**
 * Stands for a part that has a state of its own. `patch` makes it once for each key, and then only gives it new data.
 * @template T @param {string} key @param {() => Widget<T>} make @param {T} [data]
 */
export function widget(key, make, data) {
  const placeholder = h("div", { key, className: "widget" });
  placeholders.set(placeholder, { make, data });
  return placeholder;
}

const identityOf = (/** @type {Node} */ node) => drawings.get(node)?.identity ?? node.nodeName;

/** Makes `shown` like `drawn`. They are one node if it is new. @param {Node} shown @param {Node} drawn */
function update(shown, drawn) {
  if (!(shown instanceof HTMLElement)) {
    if (shown.nodeValue !== drawn.nodeValue) shown.nodeValue = drawn.nodeValue;
    return;
  }
  const placeholder = placeholders.get(drawn);
  if (!placeholder) {
    assign(shown, drawings.get(drawn)?.properties ?? {});
    return patch(shown, [...drawn.childNodes]);
  }
  const part = widgets.get(shown) ?? placeholder.make();
  if (!widgets.has(shown)) shown.append(part.element);
  widgets.set(shown, part);
  part.show?.(placeholder.data);
}

/**
 * Changes what is in an element to `content`, and keeps each node that is still wanted. So focus, selection and
 * scrolling stay with the thing that had them. An element is known by its key, or else by its class and its place.
 * @param {Element} element @param {Child} content
 */
export function patch(element, content) {
  const spare = Map.groupBy(element.childNodes, identityOf);
  const pairs = nodes(content).map((drawn) => ({ drawn, shown: spare.get(identityOf(drawn))?.shift() ?? drawn }));
  for (const unwanted of [...spare.values()].flat()) unwanted.remove();
  let next = element.firstChild;
  for (const { drawn, shown } of pairs) {
    if (shown === next) next = next.nextSibling;
    else element.insertBefore(shown, next);
    update(shown, drawn);
  }
}

/** @type {Promise<unknown>} */
let click = Promise.resolve();
addEventListener("pointerdown", () => {
  click = new Promise((resolve) => {
    // The click follows the release at once, and must find the page as it was.
    addEventListener("pointerup", () => setTimeout(resolve), { once: true });
    setTimeout(resolve, LONGEST_CLICK);
  });
});

/** Waits until no click is under way, so that a redraw does not move its target. */
export const pointerAtRest = () => click;
