// Who had which VM, and when.

import { address, badge, duration, empty, field, filters, h, link, moment, region, table } from "./dom.js";
import { live } from "./server.js";

/** @param {Lease} lease */
function row(lease) {
  const { vmid, namespace, job, endedAt, grantedAt, sampleSha256 } = lease;
  const sample = lease.sampleName ?? sampleSha256;
  const viewers = [...new Set(lease.consoles?.map(({ user }) => user))].join(" and ");
  const remarks = [lease.heldAt && "held", viewers && `console by ${viewers}`].filter(Boolean).join(", ");
  const outcome = lease.reason ? badge(lease.reason === "Succeeded" ? "succeeded" : "skipped", lease.reason) : badge("running", "Live");
  return [
    link(address("/history", { vmid }), vmid),
    lease.pool,
    job ? [link(`/jobs/${namespace}/${job}`, `${namespace}/${job}`), h("span", "quiet", ` ${lease.stage}`)] : lease.analysisId,
    sample && link(address("/history", { sample: sampleSha256 ?? sample }), h("span", "sample", sample)),
    moment(grantedAt),
    endedAt && duration((Date.parse(endedAt) - Date.parse(grantedAt)) / 1000),
    [outcome, remarks && h("span", "quiet", ` ${remarks}`)],
  ];
}

function question() {
  const { at, ...query } = Object.fromEntries(new URLSearchParams(location.search));
  const time = Date.parse(at ?? "");
  // The time stands for its whole second.
  const span = time ? { since: new Date(time).toISOString(), until: new Date(time + 999).toISOString() } : undefined;
  return address("/history", { ...query, ...span, limit: 50 });
}

export function historyPage() {
  const results = region((/** @type {{items: Lease[], metadata: {continue: string}}} */ { items, metadata }) => {
    if (!items.length) return empty("No lease matches", "History has each lease from its grant on, for as long as it is kept.");
    const older = address("/history", { ...Object.fromEntries(new URLSearchParams(location.search)), ...metadata });
    return [
      table(["VM", "Pool", "Holder", "Sample", "Granted", "For", "Outcome"], items.map(row)),
      metadata.continue && h("span", "end", link(older, "Older")),
    ];
  });
  const leases = live(question, results.element, results.show, 5000);
  const form = filters(leases.refresh,
    field("Sample or SHA-256", h("input", { name: "sample", type: "search" })),
    field("vmid", h("input", { name: "vmid", type: "number", min: "100" })),
    field("Pool", h("input", { name: "pool" })),
    field("At (local time)", h("input", { name: "at", type: "datetime-local", step: "1" })));
  return [h("h1", {}, "History"), h("section", "card", form, leases.element)];
}
