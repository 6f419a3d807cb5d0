// Turning values into text.

/** @param {string} character */
const escaped = (character) => `\\u${(character.codePointAt(0) ?? 0).toString(16).padStart(4, "0")}`;

/** Spells out characters that reorder text or steer a terminal. @param {string} text */
export const spelledOut = (text) => text.replace(/(?![\t\r\n])[\p{Cc}\p{Bidi_Control}]/gu, escaped);

/** Also spells out line ends and characters that have no shape, so that a name cannot pose as another. @param {string} name */
export const spelledOutName = (name) => name.replace(/[\p{Cc}\p{Cf}\p{Zl}\p{Zp}\p{Default_Ignorable_Code_Point}]/gu, escaped);

const CLOCK = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "medium" });

export const timeZone = CLOCK.resolvedOptions().timeZone;

/** @param {string | number} time */
export const moment = (time) => CLOCK.format(new Date(time));

/** Gives the UTC times in one of the server's sentences as local times, like all others on the page. @param {string} text */
export const withLocalTimes = (text) =>
  text.replace(/\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d(\.\d+)?Z/g, (time) => (Number.isNaN(Date.parse(time)) ? time : moment(time)));

/** Starts a message with a capital, unless it starts with a name. @param {string} text */
export const sentence = (text) => (/^[a-z]+ /.test(text) && !/^(sandpool|kubectl|vmid)/.test(text) ? text.charAt(0).toUpperCase() + text.slice(1) : text);

/** @param {number} seconds */
export function duration(seconds) {
  if (seconds < 10) return `${Number(Math.max(seconds, 0).toFixed(1))} s`;
  if (seconds < 120) return `${Math.round(seconds)} s`;
  return seconds < 7200 ? `${Math.round(seconds / 60)} min` : `${(seconds / 3600).toFixed(1)} h`;
}

/** @param {number} bytes */
export function size(bytes) {
  const power = Math.min(Math.floor(Math.log2(bytes || 1) / 10), 4);
  return `${Number((bytes / 1024 ** power).toFixed(1))} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

/** @param {number} skipped @param {number} shown @param {number} total */
export const range = (skipped, shown, total) =>
  `${(skipped + 1).toLocaleString()}–${(skipped + shown).toLocaleString()} of ${total.toLocaleString()}`;

/** Leaves out what is not set. @param {string} path @param {Query} query */
export function address(path, query) {
  const given = Object.entries(query).flatMap(([name, value]) => (value || value === 0 ? [[name, String(value)]] : []));
  return given.length ? `${path}?${new URLSearchParams(given)}` : path;
}
