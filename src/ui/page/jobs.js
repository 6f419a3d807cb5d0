// Finding jobs.

import { address, badge, empty, field, filters, h, link, loading, moment, region, table } from "./dom.js";
import { live } from "./server.js";
import { submitCard } from "./submit.js";

const PAGE = 50;
const PHASES = ["Queued", "Provisioning", "Running", "Succeeded", "Failed"];

/** @param {Match} job */
const row = (job) => [
  link(`/jobs/${job.namespace}/${job.name}`, job.name),
  badge(job.phase ?? "Submitted"),
  job.sample && h("span", "sample", job.sample),
  job.reason ?? job.stage,
  job.namespace,
  moment(job.created),
];

/** @param {Found | null} found */
function results(found) {
  if (!found) return loading();
  if (!found.total) {
    return location.search ? empty("No job matches", "A finished job may have been deleted. ", link("/history", "History"), " remembers it.")
      : empty("No jobs yet", "Drop a file above to make the first.");
  }
  const query = Object.fromEntries(new URLSearchParams(location.search));
  const skip = Number(query.skip ?? 0);
  return [
    table(["Job", "Phase", "Sample", "Stage or reason", "Namespace", "Created"], found.jobs.map(row)),
    h("div", "heading",
      h("span", "quiet", `${skip + 1}–${skip + found.jobs.length} of ${found.total.toLocaleString()}`),
      h("span", "end",
        skip > 0 && link(address("/jobs", { ...query, skip: Math.max(skip - PAGE, 0) }), "Newer"),
        skip + PAGE < found.total && link(address("/jobs", { ...query, skip: skip + PAGE }), "Older"))),
  ];
}

export function jobsPage() {
  const found = region(results);
  const list = live(() => `/jobs${location.search}`, found.element, found.show, 1000);
  const phases = [h("option", { value: "" }, "Any"), PHASES.map((phase) => h("option", {}, phase))];
  const search = filters(list.refresh,
    field("Name or SHA-256", h("input", { name: "text", type: "search", placeholder: "invoice.exe" })),
    field("Phase", h("select", { name: "phase" }, phases)),
    field("Namespace", h("input", { name: "namespace", placeholder: "Any" })));
  return [h("h1", {}, "Jobs"), submitCard(), h("section", "card", search, list.element)];
}
