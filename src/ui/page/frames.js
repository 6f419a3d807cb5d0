// The screenshots that a stage took.

import { fill, h } from "./dom.js";
import { moment } from "./format.js";
import { ask, picture, reason } from "./server.js";
import { notice, showLarge } from "./widgets.js";

/** @param {JobContext} context @param {string} index The SHA-256 of the list of frames. */
export function filmStrip({ base }, index) {
  const [caption, strip, view] = [h("figcaption"), h("div", "strip"), h("div")];

  /** A frame that cannot be fetched keeps its place, and says why. @param {Frame} frame @param {string} title */
  async function add(frame, title) {
    const found = await picture(`${base}/files/${frame.sha256}`).catch((error) => notice("bad", reason(error)));
    const image = () => (typeof found === "string" ? h("img", { src: found, alt: title }) : h("span", "missing", "Missing"));
    const enlarge = { className: "picture", ariaLabel: "Enlarge", title: "Enlarge", onclick: () => showLarge(title, image()) };
    function onchange() {
      fill(caption, `${title}, ${moment(frame.time)}`);
      fill(view, typeof found === "string" ? h("button", enlarge, image()) : found);
    }
    // The frames are radio buttons, so that they can be stepped through with the arrow keys.
    const checked = !strip.firstChild;
    strip.append(h("label", {}, h("input", { type: "radio", name: index, className: "unseen", checked, onchange }), image()));
    if (checked) onchange();
  }

  async function load() {
    const { frames } = await /** @type {Promise<{frames: Frame[]}>} */ (ask(`${base}/files/${index}`));
    for (const [number, frame] of frames.entries()) await add(frame, `Screenshot ${number + 1} of ${frames.length}`);
  }
  load().catch((error) => fill(view, notice("bad", "The screenshots cannot be shown. ", reason(error))));
  return { element: h("figure", "screen", view, strip, caption) };
}
