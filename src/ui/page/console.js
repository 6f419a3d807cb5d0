// A VNC viewer, with raw pixels only: they come over loopback or a cluster's network, and need no decoder.

import { h } from "./dom.js";
import { key } from "./server.js";

const [RAW, RESIZE] = [0, -223];
const [MOST_WIDTH, MOST_HEIGHT] = [4096, 2304];
/** @type {Record<string, number>} */
const KEYSYMS = {
  Backspace: 0xff08, Tab: 0xff09, Enter: 0xff0d, Escape: 0xff1b, Home: 0xff50, ArrowLeft: 0xff51, ArrowUp: 0xff52,
  ArrowRight: 0xff53, ArrowDown: 0xff54, PageUp: 0xff55, PageDown: 0xff56, End: 0xff57, Insert: 0xff63, Shift: 0xffe1,
  Control: 0xffe3, CapsLock: 0xffe5, Alt: 0xffe9, AltGraph: 0xffea, Meta: 0xffeb, Delete: 0xffff,
};

/** @param {string} name A keyboard event's `key`. */
function keysym(name) {
  if (/^F\d+$/.test(name)) return 0xffbd + Number(name.slice(1));
  const point = [...name].length === 1 ? (name.codePointAt(0) ?? 0) : 0;
  return KEYSYMS[name] ?? (point > 0xff ? 0x1000000 + point : point);
}

const u16 = (/** @type {number} */ value) => [(value >> 8) & 0xff, value & 0xff];
const u32 = (/** @type {number} */ value) => [...u16(value >> 16), ...u16(value)];

/** Reads a socket's messages as one run of bytes. @param {WebSocket} socket */
function reader(socket) {
  /** @type {ReadableStream<Uint8Array>} */
  const stream = new ReadableStream({
    start(messages) {
      socket.onmessage = ({ data }) => messages.enqueue(new Uint8Array(data));
      socket.onclose = () => messages.close();
    },
  });
  const messages = stream.getReader();
  /** @type {Uint8Array} */
  let rest = new Uint8Array();
  return async (/** @type {number} */ count) => {
    if (count > MOST_WIDTH * MOST_HEIGHT * 4) throw new Error("the VM sent more than a screen can hold");
    const bytes = new Uint8Array(count);
    for (let filled = 0; filled < count; ) {
      const source = rest.length ? rest : (await messages.read()).value;
      if (!source) throw new Error("the console has ended");
      const part = source.subarray(0, count - filled);
      bytes.set(part, filled);
      [filled, rest] = [filled + part.length, source.subarray(part.length)];
    }
    return new DataView(bytes.buffer);
  };
}

/** Draws until the console ends, and then fails with the reason. @param {WebSocket} socket @param {HTMLCanvasElement} canvas @param {(...bytes: number[]) => void} send */
async function draw(socket, canvas, send) {
  const read = reader(socket);
  const readText = async () => new TextDecoder().decode(await read((await read(4)).getUint32(0)));
  /** @param {number} width @param {number} height */
  function resize(width, height) {
    if (width > MOST_WIDTH || height > MOST_HEIGHT) throw new Error(`the screen is ${width} by ${height} pixels, which is too large`);
    Object.assign(canvas, { width, height });
  }
  const askForPixels = (/** @type {boolean} */ onlyChanges) => send(3, Number(onlyChanges), 0, 0, 0, 0, ...u16(canvas.width), ...u16(canvas.height));

  send(...new Uint8Array((await read(12)).buffer));
  const logins = (await read(1)).getUint8(0);
  if (logins === 0) throw new Error(await readText());
  send((await read(logins)).getUint8(0));
  await read(4);
  send(1);
  const screen = await read(20);
  await readText();
  resize(screen.getUint16(0), screen.getUint16(2));
  // The viewer asks for four bytes a pixel, red first, as a canvas has them.
  send(0, 0, 0, 0, 32, 24, 0, 1, ...u16(255), ...u16(255), ...u16(255), 0, 8, 16, 0, 0, 0);
  send(2, 0, ...u16(2), ...u32(RAW), ...u32(RESIZE));
  askForPixels(false);
  canvas.ariaBusy = "false";

  async function update() {
    let wasResized = false;
    for (let left = (await read(3)).getUint16(1); left > 0; left--) {
      const head = await read(12);
      const [width, height] = [head.getUint16(4), head.getUint16(6)];
      if (head.getInt32(8) === RESIZE) {
        resize(width, height);
        wasResized = true;
      } else if (width * height > 0) {
        const pixels = new Uint8ClampedArray((await read(width * height * 4)).buffer);
        for (let alpha = 3; alpha < pixels.length; alpha += 4) pixels[alpha] = 255;
        canvas.getContext("2d")?.putImageData(new ImageData(pixels, width), head.getUint16(0), head.getUint16(2));
      }
    }
    askForPixels(!wasResized);
  }
  const [UPDATE, BELL, CLIPBOARD] = [0, 2, 3];
  for (;;) {
    const kind = (await read(1)).getUint8(0);
    if (kind === UPDATE) await update();
    else if (kind === CLIPBOARD) await read(3).then(readText);
    else if (kind !== BELL) throw new Error("the VM's display sent something unknown");
  }
}

/** @param {string} path */
export function openConsole(path) {
  const socket = Object.assign(new WebSocket(`ws://${location.host}/api${path}?${key()}`), { binaryType: "arraybuffer" });
  const canvas = h("canvas", { tabIndex: 0, role: "application", ariaLabel: "The VM's console", ariaBusy: "true" });
  const send = (/** @type {number[]} */ ...bytes) => socket.send(new Uint8Array(bytes));
  const sendInput = (/** @type {number[]} */ ...bytes) => canvas.ariaBusy === "false" && send(...bytes);
  const sendKey = (/** @type {number} */ symbol, /** @type {boolean} */ isDown) => sendInput(4, Number(isDown), 0, 0, ...u32(symbol));
  /** @type {Map<string, number>} A key goes up as the symbol that it went down as, whatever Shift did meanwhile. */
  const pressed = new Map();

  /** @param {MouseEvent} event @param {number} [wheel] */
  function point(event, wheel = 0) {
    const scale = canvas.width / canvas.clientWidth;
    const buttons = (event.buttons & 1) | ((event.buttons & 4) >> 1) | ((event.buttons & 2) << 1);
    sendInput(5, buttons | wheel, ...u16(Math.max(event.offsetX, 0) * scale), ...u16(Math.max(event.offsetY, 0) * scale));
  }
  /** @param {string} code */
  function lift(code) {
    const symbol = pressed.get(code);
    if (symbol) sendKey(symbol, false);
    pressed.delete(code);
  }
  canvas.onkeydown = (event) => {
    event.preventDefault();
    if (event.key === "Escape" && event.shiftKey) return canvas.blur();
    const symbol = keysym(event.key);
    pressed.set(event.code, symbol);
    if (symbol) sendKey(symbol, true);
  };
  canvas.onkeyup = (event) => lift(event.code);
  canvas.onblur = () => pressed.forEach((_, code) => lift(code));
  canvas.onmousemove = canvas.onmousedown = canvas.onmouseup = (event) => point(event);
  canvas.oncontextmenu = (event) => event.preventDefault();
  canvas.onwheel = (event) => {
    event.preventDefault();
    point(event, event.deltaY < 0 ? 8 : 16);
    point(event);
  };
  function sendSecureAttention() {
    for (const isDown of [true, false]) for (const name of ["Control", "Alt", "Delete"]) sendKey(keysym(name), isDown);
  }
  const close = () => socket.close();
  return { canvas, close, sendSecureAttention, ended: draw(socket, canvas, send).finally(close) };
}
