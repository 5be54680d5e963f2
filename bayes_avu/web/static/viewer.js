/** @import {Pictures} from "./pictures.js" */
import { byId, showPane } from "./dom.js";

const MAX_SCALE = 16;
const USUAL_SCALE = 2.5;
const PAN_PIXELS = 80;

/** One large picture, which keys, the wheel, a double click or two fingers zoom and move. */
export class Viewer {
  #pane = byId("viewer");
  #pictures;
  /** @type {{picture: number, name: string} | null} */
  #subject = null;
  #scale = 1;
  /** The picture's centre, from the pane's, in pixels. */
  #offset = { x: 0, y: 0 };
  /** @type {Map<number, PointerEvent>} */
  #pointers = new Map();

  /** @param {Pictures} pictures */
  constructor(pictures) {
    this.#pictures = pictures;
    this.#pane.addEventListener("wheel", (event) => {
      event.preventDefault();
      this.zoomBy(Math.exp(-event.deltaY / 400), event);
    });
    this.#pane.addEventListener("dblclick", (event) => this.toggleZoom(event));
    this.#pane.addEventListener("pointerdown", (event) => {
      this.#pane.setPointerCapture(event.pointerId);
      this.#pointers.set(event.pointerId, event);
    });
    this.#pane.addEventListener("pointermove", (event) => this.#drag(event));
    this.#pane.addEventListener("lostpointercapture", (event) => {
      this.#pointers.delete(event.pointerId);
    });
  }

  /** Whether the picture has arrived. Nobody should answer for one that they have not seen. */
  get ready() {
    return this.#pane.childElementCount > 0;
  }

  /** @param {{picture: number, name: string}} subject */
  show(subject) {
    if (subject.picture !== this.#subject?.picture) this.#scale = 1;
    this.#subject = subject;
    showPane("viewer");
    this.#draw();
  }

  /** @param {MouseEvent} [at] */
  toggleZoom(at) {
    this.zoomBy(this.#scale > 1 ? 0 : USUAL_SCALE, at);
  }

  /**
   * @param {number} factor
   * @param {MouseEvent} [at] The point that stays in place. By default, the centre.
   */
  zoomBy(factor, at) {
    const scale = Math.min(Math.max(this.#scale * factor, 1), MAX_SCALE);
    const box = this.#pane.getBoundingClientRect();
    const x = at ? at.clientX - box.x - box.width / 2 : 0;
    const y = at ? at.clientY - box.y - box.height / 2 : 0;
    const ratio = scale / this.#scale;
    this.#offset = { x: x + (this.#offset.x - x) * ratio, y: y + (this.#offset.y - y) * ratio };
    this.#scale = scale;
    this.#draw();
  }

  /**
   * Moves a zoomed picture by an arrow key's step, and says whether it is zoomed.
   * @param {number} right
   * @param {number} down
   */
  pan(right, down) {
    this.#moveBy(-right * PAN_PIXELS, -down * PAN_PIXELS);
    return this.#scale > 1;
  }

  /**
   * @param {number} x
   * @param {number} y
   */
  #moveBy(x, y) {
    this.#offset = { x: this.#offset.x + x, y: this.#offset.y + y };
    this.#draw();
  }

  /** @param {PointerEvent} event */
  #drag(event) {
    const last = this.#pointers.get(event.pointerId);
    if (!last) return;
    this.#pointers.set(event.pointerId, event);
    const other = [...this.#pointers.values()].find((pointer) => pointer !== event);
    if (other) this.zoomBy(distance(event, other) / distance(last, other), other);
    else this.#moveBy(event.clientX - last.clientX, event.clientY - last.clientY);
  }

  #draw() {
    if (!this.#subject) return;
    const { picture, name } = this.#subject;
    const full = this.#scale > 1 ? this.#pictures.get(picture, "full") : null;
    const image = full ?? this.#pictures.get(picture, "screen");
    this.#pane.classList.toggle("zoomed", this.#scale > 1);
    if (!image) {
      this.#pane.replaceChildren();
      return;
    }
    if (image !== this.#pane.firstChild) this.#pane.replaceChildren(image);
    image.alt = name;

    const { clientWidth: width, clientHeight: height } = this.#pane;
    const shown = this.#scale * Math.min(width / image.naturalWidth, height / image.naturalHeight);
    const x = keptWithin(this.#offset.x, (shown * image.naturalWidth - width) / 2);
    const y = keptWithin(this.#offset.y, (shown * image.naturalHeight - height) / 2);
    this.#offset = { x, y };
    image.style.transform = `translate(${x}px, ${y}px) scale(${this.#scale})`;
  }
}

/**
 * @param {number} offset
 * @param {number} overhang How far the picture reaches past the pane, on each side.
 */
const keptWithin = (offset, overhang) =>
  overhang > 0 ? Math.min(Math.max(offset, -overhang), overhang) : 0;

/**
 * @param {PointerEvent} a
 * @param {PointerEvent} b
 */
const distance = (a, b) => Math.hypot(a.clientX - b.clientX, a.clientY - b.clientY) || 1;
