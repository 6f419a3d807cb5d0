// One VM's screen, as it is now.

import { openConsole } from "./console.js";
import { fill, h, patch } from "./dom.js";
import { moment, withLocalTimes } from "./format.js";
import { pause, picture, reason } from "./server.js";
import { notice } from "./widgets.js";

const hasDisplay = (/** @type {VmScreen} */ { state }) => ["running", "kept", "held"].includes(state);

/** Shows screenshots until the user opens the console, since opening it is recorded and wakes a held VM. @param {JobContext} context @param {VmScreen} screen */
export function screenCard({ path, rights }, screen) {
  const display = `${path}/stages/${screen.stage}`;
  const [still, view, remark, controls] = [h("img", { alt: "The VM's screen" }), h("div", "screen"), h("div", { role: "status" }), h("span", "end")];
  const heading = h("div", "heading", h("h2", {}, `Screen of ${screen.stage}`), h("span", "quiet", `VM ${screen.vmid}`), controls);
  const element = h("section", { className: "card", hidden: true }, heading, remark, view);
  /** @type {ReturnType<typeof openConsole> | null} */
  let viewer = null;
  /** The last thing that went wrong with the console. */
  let trouble = "";
  let busyButton = "";
  let endOfHold = "";

  /** Each button gives the keyboard back to the VM, or the next Space would press it again. @param {string} text @param {() => unknown} act */
  function consoleButton(text, act) {
    async function onclick() {
      viewer?.canvas.focus();
      busyButton = text;
      draw();
      trouble = "";
      await Promise.resolve().then(act).catch((error) => (trouble ||= reason(error)));
      busyButton = "";
      draw();
    }
    const disabled = act !== close && (!viewer?.isConnected() || busyButton === text);
    return h("button", { key: text, onclick, disabled, ariaBusy: String(busyButton === text) }, text);
  }

  function state() {
    if (!hasDisplay(screen)) return notice("plain", endOfHold || withLocalTimes(screen.remark));
    if (trouble) return notice("warning", trouble, !viewer && [". ", screen.remark]);
    if (viewer) return notice("plain", viewer.isConnected() ? "Keys and the mouse go to the VM. Shift+Esc gives the keyboard back." : "Connecting…");
    return notice("plain", rights.console ? screen.remark : "Your role does not allow the console. That takes sandpool-console.");
  }

  function draw() {
    // The card of a VM that was seen stays, to say what became of it.
    if (hasDisplay(screen)) element.hidden = false;
    else fill(view, null);
    patch(remark, state());
    patch(controls, hasDisplay(screen) && (viewer ? [
      consoleButton("Paste", async () => viewer?.type(await navigator.clipboard.readText())),
      consoleButton("Ctrl+Alt+Del", viewer.sendSecureAttention),
      consoleButton("Full size", () => view.requestFullscreen()),
      consoleButton("Close console", close),
    ] : h("button", { className: "primary", disabled: !rights.console, onclick: open }, "Open console")));
  }

  function close() {
    viewer?.close();
    viewer = null;
    fill(view, null);
  }

  /** @param {unknown} error Without one, the last trouble is over. */
  function complain(error) {
    trouble = error ? reason(error) : "";
    draw();
  }

  function open() {
    const opened = openConsole(`${display}/console`, { connected: draw, complain });
    [viewer, trouble] = [opened, ""];
    fill(view, opened.canvas);
    draw();
    opened.canvas.focus();
    opened.ended.catch((error) => {
      if (viewer !== opened) return;
      close();
      complain(error);
    });
  }

  const wantsScreenshot = () => rights.screenshot && !viewer && hasDisplay(screen) && !document.hidden;

  async function takeScreenshot() {
    const outcome = await picture(`${display}/screenshot`).catch((error) => notice("plain", reason(error)));
    URL.revokeObjectURL(still.src);
    if (typeof outcome === "string") still.src = outcome;
    if (wantsScreenshot()) fill(view, typeof outcome === "string" ? still : outcome);
  }

  /** Runs for as long as the card is on the page. A console that nobody can see must not stay open. */
  async function watch() {
    for (await pause(0); element.isConnected && screen.state !== "gone"; await pause(2000)) {
      if (wantsScreenshot()) await takeScreenshot();
    }
    close();
  }

  /** @param {VmScreen} latest */
  function show(latest) {
    // A job's status forgets a hold that has ended, so only a page that saw the hold can tell of its end.
    if (screen.state === "held" && latest.state === "gone") endOfHold = `The hold ended at ${moment(Date.now())}, and VM ${screen.vmid} is gone.`;
    screen = latest;
    if (!hasDisplay(screen)) close();
    draw();
  }
  void watch();
  return { element, show };
}
