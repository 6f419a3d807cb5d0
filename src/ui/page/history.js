// Who had which VM, and when.

import { h } from "./dom.js";
import { address, duration, moment } from "./format.js";
import { field, filters, pageLink, query } from "./forms.js";
import { live } from "./server.js";
import { badge, empty, hostileName, link, notice, runLink, table } from "./widgets.js";

/** @param {Lease} lease */
function sampleLink({ sampleName, sampleSha256 }) {
  const name = sampleName ?? sampleSha256;
  return name && link(sampleSha256 ? `/samples/${sampleSha256}` : address("/history", { search: name }), hostileName(name));
}

/** @param {Lease} lease */
function row(lease) {
  const { vmid, namespace = "", job, endedAt, grantedAt, reason } = lease;
  const viewers = [...new Set(lease.consoles?.map(({ user }) => user))].join(" and ");
  const remarks = [lease.erased && `erased by ${lease.erased.user}`, lease.heldAt && "held", viewers && `console by ${viewers}`].filter(Boolean).join(", ");
  const outcome = reason ? badge(reason === "Succeeded" ? "succeeded" : "skipped", reason) : badge("running", "Live");
  const cells = [
    link(address("/history", { vmid }), vmid),
    lease.pool,
    job ? [runLink(namespace, job, lease.jobUid, `${namespace}/${job}`), h("span", "quiet", ` ${lease.stage}`)] : lease.analysisId,
    sampleLink(lease),
    moment(grantedAt),
    endedAt && duration((Date.parse(endedAt) - Date.parse(grantedAt)) / 1000),
    [outcome, remarks && h("span", "quiet", ` ${remarks}`)],
  ];
  return { key: `${vmid} ${grantedAt}`, cells };
}

/** @param {{leases: Lease[], older: string | null, limit: string | null}} answer */
function draw({ leases, older, limit }) {
  return [
    limit && notice("plain", limit),
    leases.length ? table(["VM", "Pool", "Holder", "Sample", "Granted", "For", "Outcome"], leases.map(row))
      : empty("No lease here matches", "History has each lease from its grant on, for as long as it is kept."),
    h("span", "end", query().continue && pageLink({ continue: null }, "Latest"), older && pageLink({ continue: older }, "Older")),
  ];
}

export function historyPage() {
  const leases = live(() => `/history${location.search}`, draw, 5000);
  const form = filters(leases.refresh,
    field("Name or SHA-256", h("input", { name: "search", type: "search" })),
    field("vmid", h("input", { name: "vmid", type: "number", min: "100" })),
    field("Pool", h("input", { name: "pool" })),
    field("During the minute", h("input", { name: "at", type: "datetime-local", max: "9999-01-01T00:00" })));
  return [h("h1", {}, "History"), h("section", "card", form, leases.element)];
}
