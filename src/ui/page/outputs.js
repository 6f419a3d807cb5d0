// What a stage printed, and the files that it gave.

import { fill, h, widget } from "./dom.js";
import { address, moment, size } from "./format.js";
import { filmStrip } from "./frames.js";
import { ask, reason } from "./server.js";
import { link, notice, showLarge, table } from "./widgets.js";

const SCREENSHOTS = "screenshots";
/** The server answers only once it has fetched and checked every file, which may be GiB over a slow link. */
const DOWNLOAD_DEADLINE = 6 * 3_600_000;

/** Returns the SHA-256 of the list of a stage's frames. @param {JobContext} context @param {Stage} stage */
export const framesOf = ({ rights }, { files }) => rights.download && files?.find(({ name }) => name === SCREENSHOTS)?.sha256;

/** Buttons that take a while, with the place where their failure is shown. @param {JobContext} context @param {Task[]} tasks */
function taskButtons({ rights }, tasks) {
  const outcome = h("span");
  const buttons = tasks.map(({ text, ariaLabel, run }) => {
    async function onclick() {
      if (button.ariaBusy) return;
      button.ariaBusy = "true";
      fill(outcome, null);
      await run().catch((error) => fill(outcome, notice("bad", reason(error))));
      button.ariaBusy = null;
    }
    const button = h("button", { onclick, ariaLabel, disabled: !rights.download }, text);
    return button;
  });
  return { element: h("span", "end", outcome, buttons) };
}

/** @param {JobContext} context @param {{output?: string, bare?: boolean}} wanted */
async function download({ path, uid }, wanted) {
  /** @type {{ticket: string, failures: string[]}} */
  const { ticket, failures } = await ask(address(`${path}/ticket`, { uid }), wanted, DOWNLOAD_DEADLINE);
  h("a", { href: `/downloads/${ticket}`, download: "" }).click();
  if (failures.length) throw new Error(`the zip lacks some files: ${failures.join("; ")}`);
}

/** @param {JobContext} context @param {string} title @param {Output} file */
async function showText({ base }, title, file) {
  /** @type {{text: string | null, bytes: number}} */
  const { text, bytes } = file.bytes ? await ask(`${base}/files/${file.sha256}/text`) : { text: "", bytes: 0 };
  if (text === null) throw new Error("it is not text; download it");
  const extent = bytes < file.bytes && notice("plain", `This is the first ${size(bytes)} of ${size(file.bytes)}.`);
  showLarge(title, [extent, h("pre", { tabIndex: 0 }, text)]);
}

/** @param {JobContext} context @param {string} stage @param {Output} file */
function row(context, stage, file) {
  const output = `${stage}/${file.name}`;
  const buttons = () => taskButtons(context, [
    { text: "Show", ariaLabel: `Show ${output}`, run: () => showText(context, output, file) },
    { text: "Zip", ariaLabel: `Download ${output} in a zip`, run: () => download(context, { output }) },
    { text: "Bare", ariaLabel: `Download ${output} bare`, run: () => download(context, { output, bare: true }) },
  ]);
  const extent = size(file.bytes) + (file.incomplete ? ", incomplete" : file.truncated ? ", cut at its limit" : "");
  return { key: file.name, cells: [file.name, extent, h("code", { title: file.sha256 }, file.sha256.slice(0, 16)), widget(file.sha256, buttons)] };
}

/** @param {JobContext} context @param {Stage} stage @param {boolean} showsFrames Whether its frames are shown nowhere else. */
export function stageCard(context, stage, showsFrames) {
  const { name, vmid, output, files = [] } = stage;
  const rows = files.filter((file) => file.name !== SCREENSHOTS).map((file) => row(context, name, file));
  const streams = Object.entries({ stdout: output?.stdout, stderr: output?.stderr });
  const frames = showsFrames && framesOf(context, stage);
  const facts = [
    stage.node && ` on ${stage.node}`,
    stage.exitCode !== undefined && ` · exit code ${stage.exitCode}`,
    stage.heldUntil && ` · held until ${moment(stage.heldUntil)}`,
    stage.replayed && " · from an earlier run",
  ];
  return h("section", { key: `stage ${name}`, className: "card" },
    h("div", "heading", h("h2", {}, `Stage ${name}`), h("span", "quiet", link(address("/history", { vmid }), `VM ${vmid}`), facts)),
    streams.map(([stream, text]) => text && h("figure", { key: stream },
      h("figcaption", {}, stream, output?.truncated && " (perhaps not all of it)"), h("pre", { tabIndex: 0 }, text))),
    rows.length > 0 && table(["Output", "Size", "SHA-256", ""], rows),
    frames && widget(frames, () => filmStrip(context, frames)));
}

/** @param {JobContext} context */
export function downloadAll(context) {
  const remark = context.rights.download ? "Outputs may be malware. A zip has the password “infected”, and a bare file has no protection."
    : "Your role does not allow downloads. That takes sandpool-analyst.";
  const button = () => taskButtons(context, [{ text: "Download all", ariaLabel: "Download all", run: () => download(context, {}) }]);
  return h("div", { key: "downloads", className: "heading" }, h("span", "quiet", remark), widget("all", button));
}
