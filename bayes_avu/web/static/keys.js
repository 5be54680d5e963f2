/**
 * @typedef {keyof typeof COMMANDS} Command
 * @typedef {Command | number} Action A command, or the number of a class to answer with.
 */

export const COMMANDS = {
  cannotTell: { key: "x", title: "Cannot tell" },
  undo: { key: "u", title: "Undo" },
  search: { key: "/", title: "Find or add a class" },
  zoom: { key: "z", title: "Zoom" },
  single: { key: "o", title: "One by one" },
  grid: { key: "g", title: "Grid" },
  browse: { key: "b", title: "Browse" },
  result: { key: "r", title: "Result" },
  previousPage: { key: ",", title: "Previous page" },
  nextPage: { key: ".", title: "Next page" },
  settings: { key: "k", title: "Classes and keys" },
};

/** How far each fixed key zooms. */
export const ZOOM_KEYS = new Map([
  ["+", 1.5],
  ["=", 1.5],
  ["-", 1 / 1.5],
]);

const CLASS_KEYS = [..."1234567890abcdefghijklmnopqrstuvwxyz"];
const STORED = `${location.pathname}keys`;

/**
 * The key's name, the same with and without Caps Lock.
 * @param {KeyboardEvent} event
 */
export const keyOf = ({ key }) => (key.length === 1 ? key.toLowerCase() : key);

/** @param {string} key */
export const canChoose = (key) => key.length === 1 && key !== " " && !ZOOM_KEYS.has(key);

/** Which key does what. The user's choices are stored in the browser. Fires "change". */
export class Keys extends EventTarget {
  /** @type {Map<Action, string>} */
  #keys = new Map();
  #classCount = 0;

  constructor() {
    super();
    this.#load();
    addEventListener("storage", ({ key }) => key === STORED && this.#load());
  }

  /** @param {number} count */
  setClassCount(count) {
    if (count === this.#classCount) return;
    this.#classCount = count;
    this.#load();
  }

  /** @param {Action} action */
  keyFor(action) {
    return this.#keys.get(action) ?? "";
  }

  /** @param {string} key */
  actionFor(key) {
    return [...this.#keys].find(([, bound]) => bound === key)?.[0];
  }

  /**
   * @param {Action} action
   * @param {string} key
   */
  choose(action, key) {
    const rival = this.actionFor(key);
    if (rival !== undefined) this.#keys.set(rival, this.keyFor(action));
    this.#keys.set(action, key);
    localStorage.setItem(STORED, JSON.stringify([...this.#keys]));
    this.dispatchEvent(new Event("change"));
  }

  #load() {
    const usual = Object.entries(COMMANDS).map(([command, { key }]) => [command, key]);
    this.#keys = new Map([...usual, ...JSON.parse(localStorage.getItem(STORED) ?? "[]")]);
    const free = CLASS_KEYS.filter((key) => this.actionFor(key) === undefined);
    for (let label = 0; label < this.#classCount && free.length > 0; label++) {
      if (!this.#keys.has(label)) this.#keys.set(label, free.shift() ?? "");
    }
    this.dispatchEvent(new Event("change"));
  }
}
