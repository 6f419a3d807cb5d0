// Every run of one sample.

import { h } from "./dom.js";
import { address, moment, withLocalTimes } from "./format.js";
import { query } from "./forms.js";
import { live } from "./server.js";
import { badge, empty, hostileName, link, notice, runLink, table } from "./widgets.js";

/** @param {SampleRun} run */
const row = (run) => ({
  key: run.uid,
  cells: [
    runLink(run.namespace, run.job, run.uid, `${run.namespace}/${run.job}`),
    badge(run.phase ?? "Submitted", run.result),
    run.name && hostileName(run.name),
    run.profile,
    run.templates,
    run.startTime && moment(run.startTime),
    hostileName(withLocalTimes(run.observed)),
  ],
});

/** @param {{runs: SampleRun[], older: number | null, limit: string | null}} answer */
function draw({ runs, older, limit }) {
  return [
    limit && notice("plain", limit),
    runs.length ? table(["Job", "Result", "Sent as", "Profile", "Template", "Started", "Observed"], runs.map(row))
      : empty("No run here has this sample", "A job is listed once it has been given a VM."),
    h("span", "end", query().skip && link(location.pathname, "Latest"), older && link(address(location.pathname, { skip: older }), "Older")),
  ];
}

/** @param {string} sha256 */
export const samplePage = (sha256) => [
  h("h1", {}, "Runs of one sample"),
  h("code", "hash", sha256),
  h("section", "card", live(() => `/samples/${sha256}${location.search}`, draw, 5000).element),
];
