// One job: where its time went, why it stands as it does, and what it gave.

import { actionButtons } from "./actions.js";
import { address, badge, duration, fill, h, link, moment, notice, region, size, sized, table } from "./dom.js";
import { filmStrip, screenCard } from "./screens.js";
import { ask, live, reason } from "./server.js";

/** @param {Explanation} why */
function explanation({ phase, reason: cause, message, poolMessage, queue, share, remarks, advice }) {
  const place = queue && `Place ${queue.first}${queue.last > queue.first ? ` to ${queue.last}` : ""} of ${queue.length} in the queue`;
  const tone = phase === "Failed" ? "bad" : "warning";
  const details = [poolMessage, place, share, advice].map((line) => line && h("span", "line", reason(line)));
  return [
    cause && notice(tone, h("strong", {}, cause), ": ", message, details),
    remarks.map((remark) => notice("plain", remark)),
  ];
}

/** Draws the stages' timelines, all on one scale. @param {{stages: Stage[], timelines: Span[][], now: number}} job */
function timeline({ stages, timelines, now }) {
  const ends = (/** @type {Span} */ span) => (span.end ? Date.parse(span.end) : Math.max(now, Date.parse(span.start)));
  const first = Math.min(...timelines.flat().map((span) => Date.parse(span.start)));
  const whole = Math.max(...timelines.flat().map(ends)) - first;
  return stages.map((stage, index) => {
    const spans = (timelines[index] ?? []).map((span) => ({ ...span, length: ends(span) - Date.parse(span.start) }));
    const before = sized(h("span"), (Date.parse(spans[0]?.start ?? "") - first) / whole);
    const bars = spans.map(({ activity, length }) => sized(h("span", { className: activity, title: activity }), length / whole));
    const legend = spans.map(({ activity, length }) => h("li", activity, h("i"), `${activity} ${duration(length / 1000)}`));
    return h("div", "lane",
      h("div", {}, h("strong", {}, stage.name), badge(stage.phase ?? "Skipped", stage.phase ?? "To come")),
      h("div", {}, h("div", "track", before, bars), h("ul", "legend", legend)));
  });
}

/** @param {string} base @param {string} saveAs @param {Output} file @param {Rights} rights */
function downloadButton(base, saveAs, file, rights) {
  const place = h("span");
  async function download() {
    try {
      const ticket = await ask(`${base}/files/${file.sha256}/ticket`, saveAs);
      h("a", { href: `/downloads/${ticket}`, download: "" }).click();
    } catch (error) {
      fill(place, notice("bad", reason(error)));
    }
  }
  return [h("button", { onclick: download, disabled: !rights.download, ariaLabel: `Download ${file.name}` }, "Download"), place];
}

/** @param {string} base @param {string} job @param {Stage} stage @param {Rights} rights */
function stageCard(base, job, stage, rights) {
  const { name, vmid, output, files = [], missingFiles = [] } = stage;
  const screenshots = files.find((file) => file.name === "screenshots");
  const rows = files.filter((file) => file !== screenshots).map((file) => [
    file.name,
    size(file.bytes) + (file.incomplete ? ", incomplete" : file.truncated ? ", cut at its limit" : ""),
    h("code", { title: file.sha256 }, file.sha256.slice(0, 16)),
    downloadButton(base, `${name}-${file.name}-${job.replaceAll(".", "-")}`, file, rights),
  ]);
  const streams = Object.entries({ stdout: output?.stdout, stderr: output?.stderr });
  const facts = [
    stage.exitCode !== undefined && `exit code ${stage.exitCode}`,
    stage.heldUntil && `held until ${moment(stage.heldUntil)}`,
    stage.replayed && "from an earlier run",
  ];
  return h("section", "card",
    h("div", "heading",
      h("h2", {}, name),
      h("span", "quiet", link(address("/history", { vmid: vmid ?? "" }), `VM ${vmid}`), [` on ${stage.node}`, ...facts].filter(Boolean).join(" · "))),
    streams.map(([stream, text]) => text && h("figure", {},
      h("figcaption", {}, stream, output?.truncated && " (perhaps not all of it)"), h("pre", { tabIndex: 0 }, text))),
    rows.length > 0 && table(["Output", "Size", "SHA-256", ""], rows),
    missingFiles.map((file) => notice("warning", `${file.name} is missing: ${file.message}`)),
    files.map((file) => file.incomplete && notice("warning", `${file.name} is incomplete: ${file.incomplete}`)),
    screenshots?.truncated && !screenshots.incomplete && notice("warning", "screenshots was cut at its limit"),
    files.length > 0 && !rights.download && notice("plain", "Your role does not allow downloads. That takes sandpool-analyst."),
    screenshots && rights.download && filmStrip(base, screenshots.sha256));
}

/** @param {string} namespace @param {string} name */
export function jobPage(namespace, name) {
  const [base, path] = [`/namespaces/${namespace}`, `/namespaces/${namespace}/jobs/${name}`];
  const page = h("div", "region");
  /** @param {Rights} rights */
  function start(rights) {
    const head = region((/** @type {Pick<Job, "uid" | "sample" | "actions" | "why">} */ job) => [
      h("div", "heading", h("h1", {}, name), badge(job.why.phase ?? "Submitted"), actionButtons(path, job, rights)),
      h("p", "quiet", `Namespace ${namespace}`,
        job.sample?.name && [" · ", h("span", "sample", job.sample.name)],
        job.sample?.sha256 && [" · ", link(address("/history", { sample: job.sample.sha256 }), "Every run of this sample")]),
      explanation(job.why),
    ]);
    const [lanes, cards] = [region(timeline), h("div", "region")];
    const screen = screenCard(path, rights);
    /** @type {Map<string, (stage: Stage) => void>} */
    const stageRegions = new Map();
    /** @type {string | undefined} */
    let shownUid;

    /** @param {Job} job */
    function show({ uid, sample, actions, why, stages, timelines, hasScreen }) {
      // A different uid means that another job has taken this one's name.
      if (uid !== (shownUid ??= uid)) return location.reload();
      head.show({ uid, sample, actions, why });
      lanes.show({ stages, timelines, now: timelines.flat().some((span) => !span.end) ? Date.now() : 0 });
      screen.show(hasScreen);
      for (const stage of stages.filter(({ vmid }) => vmid)) {
        if (!stageRegions.has(stage.name)) {
          const card = region((/** @type {Stage} */ shown) => stageCard(base, name, shown, rights));
          cards.append(card.element);
          stageRegions.set(stage.name, card.show);
        }
        stageRegions.get(stage.name)?.(stage);
      }
    }
    const content = h("div", "region", head.element, h("section", "card", h("h2", {}, "Timeline"), lanes.element), screen.element, cards);
    fill(page, live(() => path, content, show, 1000).element);
  }
  return live(() => `${base}/rights`, page, start).element;
}
