// What the examiner found. The server sends one page of each list.

import { h } from "./dom.js";
import { address, range } from "./format.js";
import { field } from "./forms.js";
import { live } from "./server.js";
import { card, hostileName, table } from "./widgets.js";

const PAGE = 50;
const COLUMNS = {
  files: ["Change", "Size", "SHA-256", "Path"],
  network: ["Kind", "Times", "Target"],
  yara: ["Rule", "Path"],
  unseen: ["What", "Why"],
};

/** @typedef {keyof typeof COLUMNS} List */

/** @param {string | undefined} column @param {string} text */
function cell(column, text) {
  if (column === "SHA-256") return h("code", "short-hash", text);
  return ["Change", "Size", "Kind", "Times"].includes(column ?? "") ? text : hostileName(text);
}

/** @param {JobContext} context */
export function reportCards({ path, uid }) {
  const find = h("input", { type: "search", name: "find" });
  /** @type {Partial<Record<List, number>>} */
  let skipped = {};
  const lists = live(() => address(`${path}/report`, { uid, find: find.value, ...skipped }), draw);

  /** @param {List} list @param {Section} section */
  function pager(list, { total, skipped: before, rows }) {
    /** @param {string} text @param {number} skip */
    function button(text, skip) {
      function onclick() {
        skipped[list] = skip;
        void lists.update();
      }
      return h("button", { onclick, disabled: skip < 0 || skip >= total, ariaLabel: `${text} ${list}` }, text);
    }
    return h("div", "heading", h("span", "quiet", range(before, rows.length, total)), h("span", "end", button("Previous", before - PAGE), button("Next", before + PAGE)));
  }

  /** @param {Record<List, Section>} report */
  function draw(report) {
    return /** @type {List[]} */ (Object.keys(COLUMNS)).map((list) => {
      const { heading, all, total, rows } = report[list];
      const shown = rows.map((cells, key) => ({ key, cells: cells.map((text, column) => cell(COLUMNS[list][column], text)) }));
      return (all > 0 || list !== "unseen") && card(heading,
        all > 0 && (total ? table(COLUMNS[list], shown) : h("p", "quiet", "None of them matches.")),
        total > PAGE && pager(list, report[list]));
    });
  }

  find.oninput = () => {
    skipped = {};
    lists.refresh();
  };
  return { element: h("div", "region report", h("div", "filters", field("Find in the report", find)), lists.element) };
}
