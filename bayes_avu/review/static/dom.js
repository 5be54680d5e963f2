// Users' names reach the page only through `make` and `textContent`, and so stay text.

/**
 * @template {HTMLElement} [T=HTMLElement]
 * @param {string} id
 * @param {new () => T} [type]
 * @returns {T}
 */
export function byId(id, type) {
  const element = document.getElementById(id);
  if (!(element instanceof (type ?? HTMLElement))) throw new Error(`The page has no #${id}`);
  return /** @type {T} */ (element);
}

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {Partial<HTMLElementTagNameMap[Tag]>} properties
 * @param {(Node | string)[]} children
 * @returns {HTMLElementTagNameMap[Tag]}
 */
export function make(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

/**
 * Leaves unchanged text alone, so that a screen reader does not repeat it and a selection stays.
 * @param {Element} element
 * @param {string} text
 */
export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

/**
 * Shows one of the panes, which share the middle of the page.
 * @param {"viewer" | "tiles" | "message" | "result"} id
 */
export function showPane(id) {
  for (const pane of document.querySelectorAll(".pane")) {
    pane.toggleAttribute("hidden", pane.id !== id);
  }
}

/** @param {string} text */
export function showMessage(text) {
  setText(byId("message"), text);
  showPane("message");
}

/** @param {number} value */
export const number = (value) => value.toLocaleString("en");

/**
 * @param {number} count
 * @param {string} noun
 */
export const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;

/**
 * A class's colour. Steps of the golden angle keep neighbours far apart.
 * @param {import("./api.js").Label} label
 */
export function swatch(label) {
  const dot = make("i", { className: "swatch" });
  const numbered = typeof label === "number" && label >= 0;
  dot.style.background = numbered ? `oklch(66% 0.14 ${250 + 137.5 * label})` : "var(--faint)";
  return dot;
}
