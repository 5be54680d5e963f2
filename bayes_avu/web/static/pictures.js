/** @typedef {"tile" | "screen" | "full"} Size */

const MOST_KEPT = { tile: 200, screen: 20, full: 1 };
const RETRY_MS = 1000;

/** Pictures that are loaded, or on their way. Fires "change" when one arrives or fails. */
export class Pictures extends EventTarget {
  /** @type {Record<Size, Map<number, HTMLImageElement>>} */
  #kept = { tile: new Map(), screen: new Map(), full: new Map() };
  /** @type {WeakSet<HTMLImageElement>} */
  #decoded = new WeakSet();

  /**
   * The picture, if it can be shown at once. Otherwise it is fetched for later.
   * @param {number} picture
   * @param {Size} size
   */
  get(picture, size) {
    const kept = this.#kept[size];
    const image = kept.get(picture) ?? this.#fetch(picture, size);
    // A Map keeps the order of insertion, so its first key is the one that was unused longest.
    kept.delete(picture);
    kept.set(picture, image);
    if (kept.size > MOST_KEPT[size]) kept.delete([...kept.keys()][0]);
    return this.#decoded.has(image) ? image : null;
  }

  /**
   * @param {number} picture
   * @param {Size} size
   */
  #fetch(picture, size) {
    const image = Object.assign(new Image(), {
      src: `pictures/${picture}?size=${size}`,
      alt: "",
      draggable: false,
    });
    image
      .decode()
      .then(
        () => this.#decoded.add(image),
        () => setTimeout(() => this.#kept[size].delete(picture), RETRY_MS),
      )
      .then(() => this.dispatchEvent(new Event("change")));
    return image;
  }
}
