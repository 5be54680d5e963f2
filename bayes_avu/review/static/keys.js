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
/** @type {Record<string, string>} */
const PUNCTUATION = { Slash: "/", Comma: ",", Period: ".", Equal: "=", Minus: "-" };

/**
 * The key's name: what it types if that is ASCII, or else what an American keyboard has in its
 * place. The row of digits counts as digits also where it types signs, as in France.
 * @param {KeyboardEvent} event
 */
export function keyOf(event) {
  const { key = "", code = "", shiftKey } = event;
  const plainDigit = code.startsWith("Digit") && !shiftKey && !event.getModifierState("AltGraph");
  const typesAscii = /^[ -~]+$/.test(key) && !["Process", "Dead", "Unidentified"].includes(key);
  const place = code.match(/^(?:Key|Digit|Numpad)(.)$/)?.[1] ?? PUNCTUATION[code];
  const name = typesAscii && !plainDigit ? key : (place ?? key);
  return name.length === 1 ? name.toLowerCase() : name;
}

/** @param {string} key */
export const canChoose = (key) => key.length === 1 && key !== " " && !ZOOM_KEYS.has(key);

/** Which key does what: the job's chosen keys, and the usual ones for the rest. */
export class Keys {
  #session;

  /** @param {import("./session.js").Session} session */
  constructor(session) {
    this.#session = session;
  }

  get #keys() {
    const usual = Object.entries(COMMANDS).map(([command, { key }]) => [command, key]);
    /** @type {import("./api.js").ChosenKeys} */
    const keys = { ...Object.fromEntries(usual), ...this.#session.chosenKeys };
    const taken = Object.values(keys);
    const free = CLASS_KEYS.filter((key) => !taken.includes(key));
    for (let label = 0; label < this.#session.classes.length && free.length > 0; label++) {
      keys[label] ??= free.shift() ?? "";
    }
    return keys;
  }

  /** @param {Action} action */
  keyFor(action) {
    return this.#keys[action] ?? "";
  }

  /** @param {string} key */
  actionFor(key) {
    const action = Object.entries(this.#keys).find(([, bound]) => bound && bound === key)?.[0];
    if (action === undefined) return undefined;
    return action in COMMANDS ? /** @type {Command} */ (action) : Number(action);
  }

  /**
   * @param {Action} action
   * @param {string} key
   */
  choose(action, key) {
    const keys = this.#keys;
    const rival = this.actionFor(key);
    if (rival !== undefined) keys[rival] = this.keyFor(action);
    this.#session.chooseKeys({ ...keys, [action]: key });
  }
}
