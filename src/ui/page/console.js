// A VNC viewer, with raw pixels only: they come over loopback or a cluster's network, and need no decoder.

import { h } from "./dom.js";
import { keyboard } from "./keyboard.js";
import { key } from "./server.js";

const [RAW, RESIZE] = [0, -223];
const [MOST_WIDTH, MOST_HEIGHT] = [4096, 2304];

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

/**
 * Draws until the console ends, and then fails with the reason.
 * @param {WebSocket} socket @param {HTMLCanvasElement} canvas @param {(...bytes: number[]) => void} send @param {() => void} connected
 */
async function draw(socket, canvas, send, connected) {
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
  connected();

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

/** @param {string} path @param {{connected: () => void, complain: (error: unknown) => void}} card */
export function openConsole(path, { connected, complain }) {
  const socket = Object.assign(new WebSocket(`ws://${location.host}/api${path}?${key()}`), { binaryType: "arraybuffer" });
  const canvas = h("canvas", { tabIndex: 0, role: "application", ariaLabel: "The VM's console", ariaBusy: "true" });
  const isConnected = () => canvas.ariaBusy === "false" && socket.readyState === WebSocket.OPEN;
  const send = (/** @type {number[]} */ ...bytes) => socket.send(new Uint8Array(bytes));
  const sendInput = (/** @type {number[]} */ ...bytes) => isConnected() && send(...bytes);
  const keys = keyboard((symbol, isDown) => sendInput(4, Number(isDown), 0, 0, ...u32(symbol)), isConnected);

  /** @param {MouseEvent} event @param {number} [wheel] */
  function point(event, wheel = 0) {
    const scale = canvas.width / canvas.clientWidth;
    const buttons = (event.buttons & 1) | ((event.buttons & 4) >> 1) | ((event.buttons & 2) << 1);
    sendInput(5, buttons | wheel, ...u16(Math.max(event.offsetX, 0) * scale), ...u16(Math.max(event.offsetY, 0) * scale));
  }
  canvas.onkeydown = (event) => {
    event.preventDefault();
    if (event.key === "Escape" && event.shiftKey) return canvas.blur();
    try {
      keys.down(event);
      complain(null);
    } catch (error) {
      complain(error);
    }
  };
  canvas.onkeyup = keys.up;
  canvas.onblur = keys.releaseAll;
  canvas.onmousemove = canvas.onmousedown = canvas.onmouseup = (event) => point(event);
  canvas.oncontextmenu = (event) => event.preventDefault();
  canvas.onwheel = (event) => {
    event.preventDefault();
    point(event, event.deltaY < 0 ? 8 : 16);
    point(event);
  };
  const close = () => socket.close();
  const ended = draw(socket, canvas, send, connected).finally(close);
  return { canvas, isConnected, close, ended, type: keys.type, sendSecureAttention: keys.sendSecureAttention };
}
