// Finding jobs.

import { h } from "./dom.js";
import { address, moment, range } from "./format.js";
import { field, filters, pageLink, query } from "./forms.js";
import { live } from "./server.js";
import { submitCard } from "./submit.js";
import { badge, empty, hostileName, link, loading, notice, runLink, staleNotice, table } from "./widgets.js";

const PAGE = 50;
const PHASES = ["Queued", "Provisioning", "Running", "Succeeded", "Failed"];

/** @param {Match} job */
const row = (job) => ({
  key: job.uid,
  cells: [
    runLink(job.namespace, job.name, job.uid, job.name),
    badge(job.phase ?? "Submitted"),
    job.sample && hostileName(job.sample),
    job.reason ?? job.stage,
    job.namespace,
    moment(job.created),
  ],
});

/** @param {Found} found */
function results({ total, skipped, jobs }) {
  if (!total) {
    const history = link(address("/history", { search: query().text }), "History");
    return location.search ? empty("No job here matches", history, " also has the runs of jobs that have been deleted.")
      : empty("No jobs yet", "Drop a file above to make the first.");
  }
  return [
    table(["Job", "Phase", "Sample", "Stage or reason", "Namespace", "Created"], jobs.map(row)),
    h("div", "heading",
      h("span", "quiet", range(skipped, jobs.length, total)),
      h("span", "end",
        skipped > 0 && pageLink({ skip: Math.max(skipped - PAGE, 0) }, "Newer"),
        skipped + PAGE < total && pageLink({ skip: skipped + PAGE }, "Older"))),
  ];
}

/** @param {{found: Found | null, stale: string | null, limit: string | null}} answer */
const draw = ({ found, stale, limit }) => [staleNotice(stale), limit && notice("plain", limit), found ? results(found) : loading()];

export function jobsPage() {
  const list = live(() => `/jobs${location.search}`, draw, 1000);
  const phases = [h("option", { value: "" }, "Any"), PHASES.map((phase) => h("option", {}, phase))];
  const search = filters(list.refresh,
    field("Name or SHA-256", h("input", { name: "text", type: "search", placeholder: "invoice.exe" })),
    field("Phase", h("select", { name: "phase" }, phases)),
    field("Namespace", h("input", { name: "namespace", placeholder: "Any" })));
  return [h("h1", {}, "Jobs"), submitCard(), h("section", "card", search, list.element)];
}
