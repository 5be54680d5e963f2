/**
 * @import {Checksum, Step} from "./api.js"
 *
 * @typedef {object} Shown An image on the screen.
 * @property {Checksum} image
 * @property {boolean} visible Otherwise the page shows why it cannot be.
 * @property {string} as Where it is, and with which suggestion.
 */
import { CANNOT_TELL } from "./api.js";

// Nobody sees a picture and answers faster than this.
const LOOK_MS = 200;
// A reaction time. After a change that nobody asked for, a sooner press was meant for what was there.
const SURPRISE_MS = 600;
// Two presses that are closer than this are one.
const BOUNCE_MS = 80;
const DOUBLE_CLICK_MS = 600;

/**
 * What has been on the screen, and since when. Every answer passes through here, and counts only if
 * its images were in sight when the press began.
 */
export class Sight {
  /** The browser's own time stamp, which holds even if the page was too busy to hear the press. */
  pressBegan = 0;

  #echoMs = BOUNCE_MS;
  #answeredAt = -Infinity;
  #surprisedAt = -Infinity;
  /** @type {Map<Checksum, Shown & {since: number}>} */
  #shown = new Map();
  #tell;

  /** @param {(notice: string) => void} tell */
  constructor(tell) {
    this.#tell = tell;
    /** @param {UIEvent} event */
    const hear = (event) => {
      // A click began at its pointerdown, unless a key or a screen reader made it.
      const pressed = event.type !== "click" || (event.detail === 0 && event.isTrusted);
      if (pressed) this.pressBegan = event.timeStamp;
      this.#echoMs = event.detail > 1 ? DOUBLE_CLICK_MS : BOUNCE_MS;
    };
    for (const type of /** @type {const} */ (["keydown", "pointerdown", "click"])) {
      addEventListener(type, hear, { capture: true });
    }
  }

  /**
   * @param {Shown[]} shown
   * @param {boolean} unprompted The server caused this, and not the person.
   */
  update(shown, unprompted) {
    const now = performance.now();
    const before = this.#shown;
    this.#shown = new Map();
    for (const each of shown) {
      const old = before.get(each.image);
      const same = old?.as === each.as && old.visible === each.visible;
      this.#shown.set(each.image, same ? old : { ...each, since: now });
      if (same) before.delete(each.image);
    }
    if (unprompted && before.size > 0) this.#surprisedAt = now;
  }

  /**
   * Whether the press can have been meant for these images. If not, the person is told.
   * @param {Step["answers"]} answers
   */
  allows(answers) {
    const began = this.pressBegan;
    if (Object.keys(answers).length === 0 || began < this.#answeredAt + this.#echoMs) return false;
    const inSight = Object.entries(answers).every(([image, label]) => {
      const { since = Infinity, visible = false } = this.#shown.get(image) ?? {};
      return began >= since + Math.max(LOOK_MS, this.#echoMs) && (visible || label === CANNOT_TELL);
    });
    if (!inSight || began < this.#surprisedAt + SURPRISE_MS) {
      this.#tell("Not counted: that came before the picture could be seen.");
      return false;
    }
    this.#answeredAt = began;
    return true;
  }
}
