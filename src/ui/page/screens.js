// A VM's screen: as it is, and as it was.

import { openConsole } from "./console.js";
import { fill, h, moment, notice } from "./dom.js";
import { ask, pause, reason, request } from "./server.js";

/** Fetches an image. Its type is set here, whatever the file is, so that it can never be shown as a page. @param {string} path */
const picture = async (path) =>
  URL.createObjectURL(new Blob([await (await request(path)).arrayBuffer()], { type: "image/png" }));

/** @param {string} base @param {string} index The SHA-256 of the list of frames. */
export function filmStrip(base, index) {
  const [large, caption, strip] = [h("img", { alt: "The chosen screenshot", hidden: true }), h("figcaption"), h("div", "strip")];
  async function load() {
    const { frames } = await /** @type {Promise<{frames: Frame[]}>} */ (ask(`${base}/files/${index}`));
    for (const [number, frame] of frames.entries()) {
      const [src, title] = [await picture(`${base}/files/${frame.sha256}`), `Screenshot ${number + 1} of ${frames.length}`];
      const onchange = () => {
        Object.assign(large, { src, hidden: false });
        fill(caption, `${title}, ${moment(frame.time)}`);
      };
      // The frames are radio buttons, so that they can be stepped through with the arrow keys.
      const choice = h("input", { type: "radio", name: index, className: "unseen", checked: number === 0, onchange });
      strip.append(h("label", {}, choice, h("img", { src, alt: title })));
      if (number === 0) onchange();
    }
  }
  load().catch((error) => fill(caption, notice("bad", reason(error))));
  return h("figure", "screen", caption, strip, large);
}

/** Shows screenshots until the user opens the console, since opening it is recorded and wakes a held VM. @param {string} path @param {Rights} rights */
export function screenCard(path, rights) {
  const [still, view, remark, controls] = [h("img", { alt: "The VM's screen" }), h("div", "screen"), h("p", "quiet"), h("span", "end")];
  const element = h("section", { className: "card", hidden: true }, h("div", "heading", h("h2", {}, "Screen"), controls), remark, view);
  let isOpen = false;

  /** @param {string} text */
  function rest(text) {
    isOpen = false;
    fill(view, null);
    fill(remark, text);
    fill(controls, h("button", { className: "primary", disabled: !rights.console, onclick: open }, "Open console"));
  }

  function open() {
    const { canvas, close, sendSecureAttention, ended } = openConsole(`${path}/console`);
    isOpen = true;
    fill(remark, "Keys and the mouse go to the VM. Shift+Esc gives the keyboard back.");
    fill(controls, [h("button", { onclick: sendSecureAttention }, "Ctrl+Alt+Del"), h("button", { onclick: close }, "Close console")]);
    fill(view, canvas);
    canvas.focus();
    ended.catch((error) => rest(reason(error)));
  }

  async function watch() {
    for (; rights.screenshot; await pause(2000)) {
      if (isOpen || element.hidden || document.hidden) continue;
      const outcome = await picture(`${path}/screenshot`).catch((error) => notice("plain", reason(error)));
      URL.revokeObjectURL(still.src);
      if (typeof outcome === "string") still.src = outcome;
      if (!isOpen) fill(view, typeof outcome === "string" ? still : outcome);
    }
  }
  rest(rights.console ? "Opening the console is recorded, and wakes a held VM." : "Your role does not allow the console. That takes sandpool-console.");
  void watch();
  return { element, show: (/** @type {boolean} */ hasScreen) => (element.hidden = !hasScreen) };
}
