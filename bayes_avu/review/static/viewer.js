/**
 * @import {Checksum} from "./api.js"
 * @import {Pictures} from "./pictures.js"
 * @import {Shown} from "./sight.js"
 */
import { byId, make, setText, showPane } from "./dom.js";

const USUAL_SCALE = 2.5;
const PAN_PIXELS = 80;

/** One large picture, which keys, the wheel, a double click or two fingers zoom and move. */
export class Viewer {
  #pane = byId("viewer");
  #pictures;
  /** @type {{image: Checksum, name: string} | null} */
  #subject = null;
  #scale = 1;
  #maxScale = 16;
  #trouble = make("p", { className: "trouble", role: "alert" });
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

  /** @returns {Shown[]} */
  get shown() {
    if (this.#pane.hidden || !this.#subject || !this.#pane.firstChild) return [];
    const visible = this.#pane.firstChild instanceof HTMLImageElement;
    return [{ image: this.#subject.image, visible, as: "large" }];
  }

  /** The next picture starts unzoomed, even if it is the same. */
  reset() {
    this.#subject = null;
  }

  /** @param {{image: Checksum, name: string}} subject */
  show(subject) {
    if (subject.image !== this.#subject?.image) this.#scale = 1;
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
    const scale = Math.min(Math.max(this.#scale * factor, 1), this.#maxScale);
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
    const { image, name } = this.#subject;
    const zoomed = this.#scale > 1;
    const full = zoomed ? this.#pictures.get(image, "full") : null;
    const picture = full ?? this.#pictures.get(image, "screen");
    const failure = this.#pictures.failure(image, picture && zoomed ? "full" : "screen");
    const trouble = picture ? "This is a smaller copy." : "“Cannot tell” passes it.";
    setText(this.#trouble, `${failure} ${trouble}`);
    const children = [picture ?? [], failure ? this.#trouble : []].flat();
    if (children[0] !== this.#pane.firstChild || children.at(-1) !== this.#pane.lastChild) {
      this.#pane.replaceChildren(...children);
    }
    this.#pane.classList.toggle("zoomed", zoomed);
    if (!picture) return;
    picture.alt = name;

    const { clientWidth, clientHeight } = this.#pane;
    const { naturalWidth, naturalHeight } = picture;
    const fit = Math.min(clientWidth / naturalWidth, clientHeight / naturalHeight);
    this.#maxScale = Math.max(16, 4 / fit);
    // The picture always covers the place that it had unzoomed. Zooming in on a point of it keeps
    // that true by itself, so the point stays under the pointer.
    const room = ((this.#scale - 1) * fit) / 2;
    const x = keptWithin(this.#offset.x, room * naturalWidth);
    const y = keptWithin(this.#offset.y, room * naturalHeight);
    this.#offset = { x, y };
    picture.style.transform = `translate(${x}px, ${y}px) scale(${this.#scale})`;
  }
}

/**
 * @param {number} offset
 * @param {number} limit
 */
const keptWithin = (offset, limit) => Math.min(Math.max(offset, -limit), limit);

/**
 * @param {PointerEvent} a
 * @param {PointerEvent} b
 */
const distance = (a, b) => Math.hypot(a.clientX - b.clientX, a.clientY - b.clientY) || 1;
