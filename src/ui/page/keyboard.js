// Turning the user's keys into the guest's.
//
// QEMU maps a symbol to the key that has it on a US keyboard, and ignores whether that key needs Shift. So each character
// is sent with Shift as a US keyboard needs it, whichever keys the user pressed to make it.

import { pause } from "./server.js";

const [SHIFT, CONTROL, ALT, META, DELETE] = [0xffe1, 0xffe3, 0xffe9, 0xffeb, 0xffff];
/** @type {Record<string, number>} */
const NAMED = {
  Backspace: 0xff08, Tab: 0xff09, Enter: 0xff0d, Escape: 0xff1b, Home: 0xff50, ArrowLeft: 0xff51, ArrowUp: 0xff52,
  ArrowRight: 0xff53, ArrowDown: 0xff54, PageUp: 0xff55, PageDown: 0xff56, End: 0xff57, Insert: 0xff63, Delete: DELETE,
  "\t": 0xff09, "\n": 0xff0d,
};
/** @type {Record<string, number>} */
const MODIFIERS = { Shift: SHIFT, Control: CONTROL, Alt: ALT, Meta: META };
const NEEDS_SHIFT = /^[A-Z~!@#$%^&*()_+{}|:"<>?]$/;
/** A guest's keyboard has room for only a few keys, so pasted text is typed at this many milliseconds a character. */
const TYPING_PACE = 40;
const LONGEST_PASTE = 4096;

/** @param {string} key A keyboard event's `key`. */
function symbolOf(key) {
  if (/^F\d+$/.test(key)) return 0xffbd + Number(key.slice(1));
  return /^[ -~]$/.test(key) ? key.charCodeAt(0) : NAMED[key];
}

/** @param {string} character */
const noSuchKey = (character) => new Error(`“${character}” was not sent, since a US keyboard has no key for it`);

/** Returns the modifiers with which the guest is to get a key. @param {KeyboardEvent} event */
function modifiersOf(event) {
  const [isCharacter, isLetter] = [event.key.length === 1, /^[a-z]$/i.test(event.key)];
  // Windows reports AltGr as Ctrl and Alt, and a Mac has Alt in its place. Those are then a part of the character.
  const isComposed = event.getModifierState("AltGraph") || (isCharacter && !isLetter && navigator.platform.startsWith("Mac") && !event.ctrlKey);
  const [control, alt] = [event.ctrlKey && !isComposed, event.altKey && !isComposed];
  // Caps Lock changes the letter of a shortcut, and must not add Shift to it.
  const shift = isCharacter && !(isLetter && (control || alt)) ? NEEDS_SHIFT.test(event.key) : event.shiftKey;
  return [shift && SHIFT, control && CONTROL, alt && ALT, event.metaKey && META].filter((each) => each !== false);
}

/** @param {(symbol: number, isDown: boolean) => void} send @param {() => boolean} isConnected */
export function keyboard(send, isConnected) {
  /** @type {Set<number>} The modifiers that are down in the guest. */
  const held = new Set();
  let isPasting = false;

  /** @param {number} modifier @param {boolean} isDown */
  function set(modifier, isDown) {
    if (held.has(modifier) !== isDown) send(modifier, isDown);
    if (isDown) held.add(modifier);
    else held.delete(modifier);
  }

  /** Sends a whole stroke, so that a slow link cannot make the guest repeat a key. @param {number} symbol @param {number[]} modifiers */
  function strike(symbol, modifiers) {
    const before = new Set(held);
    for (const modifier of Object.values(MODIFIERS)) set(modifier, modifiers.includes(modifier));
    for (const isDown of [true, false]) send(symbol, isDown);
    for (const modifier of Object.values(MODIFIERS)) set(modifier, before.has(modifier));
  }

  /** @type {Map<string, number>} A modifier goes up as what it went down as, though Shift can change its name meanwhile. */
  const pressed = new Map();

  /** @param {KeyboardEvent} event */
  function down(event) {
    if (isPasting) {
      isPasting = event.key !== "Escape";
      throw new Error("keys are not sent during a paste; Esc ends it");
    }
    const [modifier, symbol] = [MODIFIERS[event.key], symbolOf(event.key)];
    if (modifier) {
      pressed.set(event.code, modifier);
      return set(modifier, true);
    }
    if (event.key === "Dead") throw new Error("an accent key was not sent; paste that character instead");
    if (!symbol && [...event.key].length === 1) throw noSuchKey(event.key);
    if (symbol) strike(symbol, modifiersOf(event));
  }

  /** @param {KeyboardEvent} event */
  function up(event) {
    const modifier = pressed.get(event.code);
    if (modifier) set(modifier, false);
  }

  /** Types all of the text or none of it. @param {string} text */
  async function type(text) {
    const characters = [...text.replaceAll("\r\n", "\n")];
    const foreign = characters.find((character) => !symbolOf(character));
    if (foreign) throw new Error(`nothing was pasted, since a US keyboard has no key for “${foreign}”`);
    if (characters.length > LONGEST_PASTE) throw new Error(`nothing was pasted, since that has over ${LONGEST_PASTE} characters; use sandpool cp`);
    isPasting = true;
    for (const character of characters) {
      if (!isPasting || !isConnected()) throw new Error("the paste was ended part of the way through");
      strike(symbolOf(character) ?? 0, NEEDS_SHIFT.test(character) ? [SHIFT] : []);
      await pause(TYPING_PACE);
    }
    isPasting = false;
  }

  return {
    down,
    up,
    type,
    releaseAll: () => held.forEach((modifier) => set(modifier, false)),
    sendSecureAttention: () => strike(DELETE, [CONTROL, ALT]),
  };
}
