/**
 * @import {Checksum} from "./api.js"
 * @typedef {"tile" | "screen" | "full"} Size
 * @typedef {{picture: HTMLImageElement | null, failure: string, retryAt: number}} Entry
 */

const MOST_KEPT = { tile: 200, screen: 20, full: 1 };
const RETRY_MS = 1000;

/** Pictures that are loaded, or on their way. Fires "change" when one arrives or fails. */
export class Pictures extends EventTarget {
  /** @type {Record<Size, Map<Checksum, Entry>>} */
  #kept = { tile: new Map(), screen: new Map(), full: new Map() };

  /**
   * The picture, if it can be shown at once. Otherwise it is fetched for later.
   * @param {Checksum} image
   * @param {Size} size
   */
  get(image, size) {
    const kept = this.#kept[size];
    const entry = kept.get(image) ?? { picture: null, failure: "", retryAt: 0 };
    if (performance.now() >= entry.retryAt) this.#fetch(`pictures/${image}?size=${size}`, entry);
    // A Map keeps the order of insertion, so its first key is the one that was unused longest.
    kept.delete(image);
    kept.set(image, entry);
    if (kept.size > MOST_KEPT[size]) kept.delete([...kept.keys()][0]);
    return entry.picture;
  }

  /**
   * Why the picture cannot be shown. Empty if it can, or if only the connection is lost.
   * @param {Checksum} image
   * @param {Size} size
   */
  failure(image, size) {
    return this.#kept[size].get(image)?.failure ?? "";
  }

  /**
   * @param {string} src
   * @param {Entry} entry
   */
  async #fetch(src, entry) {
    entry.retryAt = Infinity;
    const picture = Object.assign(new Image(), { src, alt: "", draggable: false });
    // A browser may refuse to decode a very large picture ahead of time, and still draw it.
    await picture.decode().catch(() => {});
    if (picture.naturalWidth > 0) {
      entry.picture = picture;
      entry.failure = "";
    } else {
      entry.failure = await reasonFor(src).catch(() => "");
      entry.retryAt = performance.now() + RETRY_MS;
    }
    this.dispatchEvent(new Event("change"));
  }
}

/** @param {string} src */
async function reasonFor(src) {
  const response = await fetch(src);
  return response.ok ? "This browser cannot show the picture." : (await response.json()).detail;
}
