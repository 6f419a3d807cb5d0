// One run: first what it showed of its sample, then its VMs, its time and its outputs.

import { actionButtons } from "./actions.js";
import { h, widget } from "./dom.js";
import { address, moment, sentence, withLocalTimes } from "./format.js";
import { query } from "./forms.js";
import { filmStrip } from "./frames.js";
import { downloadAll, framesOf, stageCard } from "./outputs.js";
import { reportCards } from "./report.js";
import { screenCard } from "./screens.js";
import { live } from "./server.js";
import { timeline } from "./timeline.js";
import { badge, card, hostileName, link, namedValues, notice, staleNotice } from "./widgets.js";

/** @param {Job} job */
function explanation({ why: { phase, reason, message, poolMessage, share, advice }, place }) {
  const details = [poolMessage, place, share, advice].map((line) => line && h("span", "line", sentence(line)));
  if (!reason) return !phase && advice && notice("warning", sentence(advice));
  return notice(phase === "Failed" ? "bad" : "warning", h("strong", {}, reason), ": ", message, details);
}

/** @param {JobContext} context @param {Job} job */
function lead({ namespace }, job) {
  const { sample, profile, templates, start, hasStarted, report, why } = job;
  const isDoubtful = !hasStarted && ["Succeeded", "Failed"].includes(why.phase ?? "");
  return h("section", { key: "lead", className: "card" },
    namedValues("facts", [
      ["Sample", sample?.name && hostileName(sample.name)],
      ["SHA-256", sample?.sha256 && [h("code", "hash", sample.sha256), " ", link(`/samples/${sample.sha256}`, "Every run of this sample")]],
      ["Profile", profile],
      ["Template", templates],
      ["Namespace", namespace],
    ]),
    job.erased && notice("bad", h("strong", {}, `This sample was ${withLocalTimes(job.erased)}.`)),
    start && notice(isDoubtful ? "bad" : "plain", h("strong", {}, start)),
    explanation(job),
    report?.absence && notice("warning", sentence(report.absence)),
    job.gaps.map((gap) => notice("warning", withLocalTimes(gap))));
}

/** @param {JobContext} context @param {Account} account @param {Stage | undefined} stage */
function observations(context, { heading, events }, stage) {
  const frames = stage && framesOf(context, stage);
  const items = events.map(({ time, after, what }) => h("li", {}, h("time", { className: "quiet", title: moment(time) }, `+${after}`), hostileName(what)));
  return card(heading,
    h("div", "beside observed",
      events.length ? h("ol", "events", items) : h("p", "quiet", "Nothing has been observed."),
      frames && widget(frames, () => filmStrip(context, frames))));
}

/** @param {JobContext} context @param {Job} job */
function draw(context, job) {
  const { why, stages, accounts, report } = job;
  const hasAccount = (/** @type {Stage} */ stage) => accounts.some((account) => account.stage === stage.name);
  const hasFiles = stages.some((stage) => stage.files?.length);
  return [
    h("div", "heading", h("h1", {}, why.job), badge(why.phase ?? "Submitted"), actionButtons(context, job.actions)),
    staleNotice(job.stale),
    lead(context, job),
    accounts.map((account) => observations(context, account, stages.find(({ name }) => name === account.stage))),
    report?.sha256 && widget(`report ${report.sha256}`, () => reportCards(context)),
    job.screens.map((screen) => widget(`screen ${screen.stage} ${screen.vmid}`, () => screenCard(context, screen), screen)),
    card("Timeline", timeline(job), why.remarks.map((remark) => notice("plain", withLocalTimes(remark)))),
    stages.map((stage) => stage.vmid !== undefined && stageCard(context, stage, !hasAccount(stage))),
    hasFiles && downloadAll(context),
  ];
}

/** @param {string} namespace @param {string} name */
export function jobPage(namespace, name) {
  const [base, path] = [`/namespaces/${namespace}`, `/namespaces/${namespace}/jobs/${name}`];
  /** @param {Rights} rights @param {Job} job */
  function show(rights, job) {
    // From now on the address names this run, and not whichever job has its name.
    if (!query().uid) history.replaceState(null, "", address(location.pathname, { uid: job.uid }));
    return draw({ namespace, base, path, uid: job.uid, rights }, job);
  }
  const follow = (/** @type {Rights} */ rights) =>
    widget("job", () => live(() => address(path, { uid: query().uid }), (/** @type {Job} */ job) => show(rights, job), 1000));
  return live(() => `${base}/rights`, follow).element;
}
