// Turning files into jobs.

import { field, fill, h, link, notice, size } from "./dom.js";
import { Failure, ask, insist, key, reason } from "./server.js";

/** @typedef {{stored: boolean, maxBytes: number}} Stored */

/** Uploads a file and shows its progress, which `fetch` cannot do. @param {string} path @param {File} file @param {HTMLProgressElement} bar */
function upload(path, file, bar) {
  return new Promise((resolve, reject) => {
    const put = new XMLHttpRequest();
    put.open("PUT", `/api${path}`);
    put.setRequestHeader("sandpool-key", key());
    put.upload.onprogress = ({ loaded, total }) => (bar.value = loaded / total);
    put.onloadend = () => (put.status === 200 ? resolve(null) : reject(new Failure(put.status, put.responseText)));
    put.send(file);
  });
}

/** Submits a file, and returns its job's name. @param {string} base @param {string} profile @param {File} file @param {HTMLProgressElement} bar */
async function submit(base, profile, file, bar) {
  const { maxBytes } = await /** @type {Promise<Stored>} */ (ask(`${base}/files/${"0".repeat(64)}/stored`));
  if (file.size > maxBytes) throw new Error(`a file may have at most ${size(maxBytes)}; the chart's files.maxBytes sets that`);
  const content = await file.arrayBuffer().catch(() => {
    throw new Error("it cannot be read; for a folder, or a file of some GiB, use sandpool submit");
  });
  const digest = new Uint8Array(await crypto.subtle.digest("SHA-256", content));
  const sha256 = Array.from(digest, (byte) => byte.toString(16).padStart(2, "0")).join("");
  const { stored } = await /** @type {Promise<Stored>} */ (ask(`${base}/files/${sha256}/stored`));
  if (!stored) await upload(`${base}/files/${sha256}`, file, bar);
  return /** @type {Promise<string>} */ (ask(`${base}/jobs`, { profile, name: file.name, sha256 }));
}

/** Returns a namespace's profiles, or fails if no file could be submitted there. @param {string} namespace */
async function profilesOf(namespace) {
  const base = `/namespaces/${encodeURIComponent(namespace)}`;
  const rights = await /** @type {Promise<Rights>} */ (insist(`${base}/rights`));
  if (!rights.create || !rights.upload) throw new Error(`Your role does not allow submitting files in ${namespace}. That takes sandpool-analyst.`);
  const profiles = await /** @type {Promise<Profile[]>} */ (insist(`${base}/profiles`));
  if (!profiles.length) throw new Error(`Namespace ${namespace} has no AnalysisProfile. Apply one, such as examples/profiles.yaml.`);
  return profiles;
}

export function submitCard() {
  const [namespace, profile] = [h("input", { name: "into" }), h("select", { name: "profile" })];
  const [button, remark, list] = [h("button", { className: "primary", disabled: true }, "Submit"), h("div", "region"), h("ul", "uploads")];
  const picker = h("input", { type: "file", multiple: true, className: "unseen" });
  const zone = h("label", "drop", picker, h("strong", {}, "Drop files here"), h("span", "quiet", "or choose them"));
  /** @type {Map<File, HTMLElement>} The files that have yet to be submitted, each with the place for its outcome. */
  const waiting = new Map();
  /** @type {Profile[]} */
  let profiles = [];
  let obstacle = "";

  function update() {
    const chosen = profiles.find(({ name }) => name === profile.value);
    const fault = obstacle || chosen?.fault;
    fill(remark, fault ? notice("warning", reason(fault)) : chosen?.description && h("p", "quiet", chosen.description));
    button.disabled = Boolean(fault) || !chosen || waiting.size === 0;
  }

  async function loadProfiles() {
    const name = namespace.value.trim();
    // No file may go to this namespace with a profile of the namespace that was chosen before.
    [profiles, obstacle] = [[], ""];
    update();
    const found = await profilesOf(name).catch(reason);
    if (name !== namespace.value.trim()) return;
    [profiles, obstacle] = typeof found === "string" ? [[], found] : [found, ""];
    fill(profile, profiles.map((each) => h("option", {}, each.name)));
    update();
  }

  /** @param {Iterable<File>} files */
  function add(files) {
    for (const file of files) {
      const outcome = h("span", "end");
      const item = h("li", {}, h("span", "sample", file.name), h("span", "quiet", size(file.size)), outcome);
      const remove = () => {
        waiting.delete(file);
        item.remove();
        update();
      };
      outcome.append(h("button", { type: "button", onclick: remove }, "Remove"));
      waiting.set(file, outcome);
      list.append(item);
    }
    picker.value = "";
    update();
  }

  /** @param {SubmitEvent} event */
  async function submitAll(event) {
    event.preventDefault();
    if (button.disabled) return;
    const [into, method, files] = [encodeURIComponent(namespace.value.trim()), profile.value, [...waiting]];
    waiting.clear();
    update();
    const submitting = new AbortController();
    addEventListener("beforeunload", (leaving) => leaving.preventDefault(), { signal: submitting.signal });
    for (const [, outcome] of files) fill(outcome, "Waiting");
    for (const [file, outcome] of files) {
      const bar = h("progress", { ariaLabel: "Upload" });
      fill(outcome, bar);
      try {
        const job = await submit(`/namespaces/${into}`, method, file, bar);
        fill(outcome, link(`/jobs/${into}/${job}`, job));
      } catch (error) {
        fill(outcome, notice("bad", reason(error)));
      }
    }
    submitting.abort();
  }

  zone.ondrop = (event) => add(event.dataTransfer?.files ?? []);
  picker.onchange = () => add(picker.files ?? []);
  namespace.onchange = loadProfiles;
  profile.onchange = update;
  const start = (/** @type {Scope} */ scope) => {
    namespace.value = scope.namespace;
    return loadProfiles();
  };
  insist("/scope").then(start, (error) => fill(remark, notice("warning", reason(error))));
  const choices = h("div", "filters", field("Namespace", namespace), field("Profile", profile), button);
  return h("form", { className: "card", onsubmit: submitAll }, h("div", "beside even", zone, h("div", "region", choices, remark)), list);
}
