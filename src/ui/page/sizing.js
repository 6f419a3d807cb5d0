// How a pool has fared, and how it would at other sizes.

import { address, duration, empty, field, fill, filters, h, moment, notice, region, size, sized, stats, table } from "./dom.js";
import { live } from "./server.js";

/** @param {string} title @param {Advice["periods"]} periods @param {"mostSlotsUsed" | "p95WaitSeconds"} measure @param {(value: number) => string} format */
function chart(title, periods, measure, format) {
  const most = Math.max(...periods.map((period) => period[measure]));
  const bars = periods.map((period) => sized(h("span", { title: `${moment(period.start * 1000)}: ${format(period[measure])}` }), period[measure] / most));
  const ends = [periods[0], periods.at(-1)].map((period) => period && h("span", {}, moment(period.start * 1000)));
  return h("section", "card",
    h("div", "heading", h("h2", {}, title), h("span", "quiet end", `at most ${format(most)}`)),
    h("div", { className: `chart ${measure}`, role: "img", ariaLabel: `${title}, over time` }, bars),
    h("div", "axis quiet", ends));
}

/** @param {Advice} advice */
function report({ leases, currentSize, recommendedSize, recommendedWarm, memoryBytes, patch, predictions, periods }) {
  const longest = Math.max(...predictions.map((prediction) => prediction.p95WaitSeconds));
  const rows = predictions.map(({ size: slots, meanWaitSeconds, p95WaitSeconds }) => {
    const marks = [slots === currentSize && "now", slots === recommendedSize && "recommended"].filter(Boolean).join(", ");
    const bar = sized(h("span", "bar"), p95WaitSeconds / longest);
    return [[slots, marks && h("strong", {}, ` ← ${marks}`)], duration(meanWaitSeconds), duration(p95WaitSeconds), bar];
  });
  const copy = h("button", { onclick: () => navigator.clipboard.writeText(patch ?? "").then(() => fill(copy, "Copied")) }, "Copy");
  const hours = ((periods.at(-1)?.start ?? 0) - (periods[0]?.start ?? 0)) / 3600;
  return [
    h("section", "card",
      stats([
        ["Slots now", currentSize],
        ["Recommended", recommendedSize],
        ["Warm VMs to keep", recommendedWarm ?? "–"],
        ["RAM in full use", memoryBytes ? size(memoryBytes) : "–"],
        ["Leases replayed", leases.toLocaleString()],
      ]),
      hours < 24 && notice("plain", "This history covers less than a day, so its load may not be typical.")),
    h("div", "beside even",
      chart("Slots in use", periods, "mostSlotsUsed", String),
      chart("Wait for a slot, 95th percentile", periods, "p95WaitSeconds", duration),
      h("section", "card", h("h2", {}, "The wait at other sizes"), table(["Slots", "Mean", "95% within", ""], rows)),
      h("section", "card",
        h("div", "heading", h("h2", {}, "The change, for Git"), patch && h("span", "end", copy)),
        patch ? h("pre", { tabIndex: 0 }, patch) : notice("warning", "No range of that size is free."))),
  ];
}

function question() {
  const { pool = "", days = "30", wait = "60" } = Object.fromEntries(new URLSearchParams(location.search));
  const since = new Date(Date.now() - (Math.min(Number(days), 36_500) || 30) * 86_400_000).toISOString();
  return address(`/pools/${encodeURIComponent(pool)}/sizing`, { since, targetWaitSeconds: wait });
}

export function sizingPage() {
  const page = h("div", "region");
  /** @param {Fleet} fleet */
  function start({ pools }) {
    const names = pools.map(({ summary }) => summary.name);
    if (!names[0]) return fill(page, empty("No pools yet", "Sizing replays the history of a pool."));
    if (!new URLSearchParams(location.search).has("pool")) history.replaceState(null, "", address("/sizing", { pool: names[0] }));
    const advice = region(report);
    const answer = live(question, advice.element, advice.show);
    const form = filters(answer.refresh,
      field("Pool", h("select", { name: "pool" }, names.map((name) => h("option", {}, name)))),
      field("Days of history", h("input", { name: "days", type: "number", min: "1", value: "30" })),
      field("Target wait, in seconds", h("input", { name: "wait", type: "number", min: "0", value: "60" })));
    fill(page, [form, answer.element]);
  }
  return [h("h1", {}, "Sizing"), live(() => "/fleet", page, start).element];
}
