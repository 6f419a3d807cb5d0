// Turning files into jobs.

import { fill, h, patch } from "./dom.js";
import { size } from "./format.js";
import { field } from "./forms.js";
import { Failure, ask, insist, key, reason } from "./server.js";
import { hostileName, link, notice } from "./widgets.js";

/** @typedef {{stored: boolean, maxBytes: number}} Stored */
/** @typedef {{namespace: string, profile: string}} Destination */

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

/** Looks only at the flags of a zip's first entry. @param {ArrayBuffer} content */
const isEncryptedZip = (content) => content.byteLength > 6 && new DataView(content).getUint32(0) === 0x504b0304 && (new DataView(content).getUint8(6) & 1) === 1;

/** Submits a file, and returns its job's name. @param {Destination} destination @param {File} file @param {HTMLProgressElement} bar */
async function submit({ namespace, profile }, file, bar) {
  const base = `/namespaces/${namespace}`;
  const { maxBytes } = await /** @type {Promise<Stored>} */ (ask(`${base}/files/${"0".repeat(64)}/stored`));
  if (file.size > maxBytes) throw new Error(`a file may have at most ${size(maxBytes)}; the chart's files.maxBytes sets that`);
  const content = await file.arrayBuffer().catch(() => {
    throw new Error("it cannot be read; for a folder, or a file of some GiB, use sandpool submit");
  });
  if (isEncryptedZip(content)) throw new Error("it is an encrypted zip; to analyse what is in it, use sandpool submit --password");
  const digest = new Uint8Array(await crypto.subtle.digest("SHA-256", content));
  const sha256 = Array.from(digest, (byte) => byte.toString(16).padStart(2, "0")).join("");
  const { stored } = await /** @type {Promise<Stored>} */ (ask(`${base}/files/${sha256}/stored`));
  if (!stored) await upload(`${base}/files/${sha256}`, file, bar);
  return /** @type {Promise<string>} */ (ask(`${base}/jobs`, { profile, name: file.name, sha256 }));
}

/** Returns a namespace's profiles, or fails if no file could be submitted there. @param {string} namespace */
async function profilesOf(namespace) {
  if (!namespace) throw new Error("Name a namespace.");
  const base = `/namespaces/${encodeURIComponent(namespace)}`;
  const rights = await /** @type {Promise<Rights>} */ (insist(`${base}/rights`));
  if (!rights.create || !rights.upload) throw new Error(`Your role does not allow submitting files in ${namespace}. That takes sandpool-analyst.`);
  const profiles = await /** @type {Promise<Profile[]>} */ (insist(`${base}/profiles`));
  if (!profiles.length) throw new Error(`Namespace ${namespace} has no AnalysisProfile. Apply one, such as examples/profiles.yaml.`);
  return profiles;
}

/** The choice of a namespace and a profile. The profile changes only by the user's hand. @param {() => void} changed */
function chooser(changed) {
  const [namespace, profile, remark] = [h("input", { name: "into" }), h("select", { name: "profile" }), h("div", "region")];
  /** @type {Profile[]} */
  let profiles = [];
  let [obstacle, wanted] = ["", ""];

  function destination() {
    const chosen = profiles.find(({ name }) => name === wanted);
    return chosen && !chosen.fault ? { namespace: namespace.value.trim(), profile: wanted } : null;
  }

  function explain() {
    const chosen = profiles.find(({ name }) => name === wanted);
    const lack = profiles.length > 0 && !chosen && `Namespace ${namespace.value.trim()} has no profile ${wanted}. Choose another.`;
    const fault = obstacle || lack || chosen?.fault;
    patch(remark, fault ? notice("warning", reason(fault)) : chosen?.description && h("p", "quiet", chosen.description));
    changed();
  }

  async function load() {
    const name = namespace.value.trim();
    [profiles, obstacle] = [[], ""];
    explain();
    const found = await profilesOf(name).catch(reason);
    if (name !== namespace.value.trim()) return;
    [profiles, obstacle] = typeof found === "string" ? [[], found] : [found, ""];
    wanted ||= profiles[0]?.name ?? "";
    fill(profile, profiles.map((each) => h("option", {}, each.name)));
    profile.value = wanted;
    explain();
  }

  namespace.oninput = load;
  profile.onchange = () => {
    wanted = profile.value;
    explain();
  };
  const start = (/** @type {{namespace: string}} */ scope) => {
    namespace.value ||= scope.namespace;
    return load();
  };
  insist("/scope").then(start, (error) => patch(remark, notice("warning", reason(error))));
  return { fields: [field("Namespace", namespace), field("Profile", profile)], remark, destination };
}

/** One file in the list, from its drop until it has a job. @param {File} file @param {() => Destination | null} chosen @param {() => void} removed */
function entry(file, chosen, removed) {
  const outcome = h("span", "end");
  const element = h("li", {}, hostileName(file.name), h("span", "quiet", size(file.size)), outcome);
  function remove() {
    element.remove();
    removed();
  }
  const removeButton = h("button", { type: "button", onclick: remove }, "Remove");

  /** @param {Destination} destination */
  async function send(destination) {
    const [bar, sending] = [h("progress", { ariaLabel: "Upload" }), new AbortController()];
    addEventListener("beforeunload", (leaving) => leaving.preventDefault(), { signal: sending.signal });
    fill(outcome, bar);
    try {
      const job = await submit(destination, file, bar);
      fill(outcome, [h("span", "quiet", destination.profile), link(`/jobs/${destination.namespace}/${job}`, job)]);
    } catch (error) {
      fill(outcome, [notice("bad", reason(error)), h("button", { type: "button", onclick: retry }, "Retry"), removeButton]);
    }
    sending.abort();
  }

  /** The file goes where the form says now, which the user may have changed to mend the failure. */
  function retry() {
    const destination = chosen();
    if (destination) void send(destination);
  }
  fill(outcome, removeButton);
  return { element, send, wait: () => fill(outcome, "Waiting") };
}

export function submitCard() {
  const [button, list] = [h("button", { className: "primary", disabled: true }, "Submit"), h("ul", "uploads")];
  const picker = h("input", { type: "file", multiple: true, className: "unseen" });
  const zone = h("label", "drop", picker, h("strong", {}, "Drop files here"), h("span", "quiet", "or choose them"));
  /** @type {Set<ReturnType<typeof entry>>} */
  const unsent = new Set();
  const choice = chooser(update);

  function update() {
    button.disabled = !choice.destination() || unsent.size === 0;
  }

  /** @param {Iterable<File>} files */
  function add(files) {
    for (const file of files) {
      const added = entry(file, choice.destination, () => unsent.delete(added) && update());
      unsent.add(added);
      list.append(added.element);
    }
    picker.value = "";
    update();
  }

  async function submitAll() {
    const [destination, entries] = [choice.destination(), [...unsent]];
    if (!destination) return;
    unsent.clear();
    update();
    for (const each of entries) each.wait();
    for (const each of entries) await each.send(destination);
  }

  zone.ondrop = (event) => add(event.dataTransfer?.files ?? []);
  picker.onchange = () => add(picker.files ?? []);
  button.onclick = submitAll;
  return h("section", "card", h("div", "beside even", zone, h("div", "region", h("div", "filters", choice.fields, button), choice.remark)), list);
}
