/**
 * @import {Action, Command, Keys} from "./keys.js"
 * @import {Session} from "./session.js"
 */
import * as api from "./api.js";
import { byId, make, setText, swatch } from "./dom.js";
import { COMMANDS, canChoose, keyOf } from "./keys.js";

/** The dialog in which one adds and renames classes, and chooses keys. */
export class Settings {
  #dialog = byId("settings", HTMLDialogElement);
  #session;
  #keys;
  /** @type {Map<Action, HTMLButtonElement>} */
  #keyButtons = new Map();
  /** @type {Action | null} The action whose new key is awaited. */
  #listening = null;

  /**
   * @param {Session} session
   * @param {Keys} keys
   */
  constructor(session, keys) {
    this.#session = session;
    this.#keys = keys;
    this.#dialog.onkeydown = (event) => this.#onKey(event);
    byId("add-class").onsubmit = (event) => {
      event.preventDefault();
      this.#add(byId("new-class", HTMLInputElement));
    };
  }

  open() {
    this.#report("");
    byId("class-keys").replaceChildren();
    this.#list();
    this.#dialog.showModal();
  }

  #list() {
    // Rows that are there stay, since someone may be typing in one.
    const rows = byId("class-keys");
    for (const [label, name] of [...this.#session.classes.entries()].slice(rows.children.length)) {
      const field = make("input", { defaultValue: name, maxLength: 200 });
      field.ariaLabel = `Rename ${name}`;
      field.onchange = () => this.#rename(label, field);
      const button = this.#keyButton(label, name);
      rows.append(make("div", { className: "row" }, swatch(label), field, button));
    }
    const commands = Object.entries(COMMANDS).map(([command, { title }]) => {
      const button = this.#keyButton(/** @type {Command} */ (command), title);
      return make("div", { className: "row" }, make("span", {}, title), button);
    });
    byId("command-keys").replaceChildren(...commands);
    this.#listen(null);
  }

  /**
   * @param {Action} action
   * @param {string} title
   */
  #keyButton(action, title) {
    const button = make("button", { type: "button", className: "key", title: `Key for ${title}` });
    button.onclick = () => {
      button.focus();
      this.#listen(action);
    };
    button.onblur = () => this.#listen(null);
    this.#keyButtons.set(action, button);
    return button;
  }

  /** @param {Action | null} listening */
  #listen(listening) {
    this.#listening = listening;
    for (const [action, button] of this.#keyButtons) {
      button.classList.toggle("listening", action === listening);
      setText(button, action === listening ? "Press a key" : this.#keys.keyFor(action) || "None");
    }
  }

  /** @param {KeyboardEvent} event */
  #onKey(event) {
    const key = keyOf(event);
    if (key === "Escape" && event.target instanceof HTMLInputElement && !event.isComposing) {
      event.target.value = event.target.defaultValue;
    }
    if (this.#listening === null || (key.length > 1 && key !== "Escape")) return;
    event.preventDefault();
    if (canChoose(key)) this.#keys.choose(this.#listening, key);
    this.#report(canChoose(key) || key === "Escape" ? "" : "That key has a fixed use.", true);
    this.#listen(null);
  }

  /** @param {HTMLInputElement} field */
  async #add(field) {
    const name = field.value;
    field.value = "";
    try {
      const notice = this.#session.noticeOfAdding(name.trim());
      await api.addClass(name);
      await this.#session.sync();
      this.#report(notice);
      this.#list();
    } catch (error) {
      field.value ||= name;
      this.#report(api.explain(error), true);
    }
  }

  /**
   * @param {number} label
   * @param {HTMLInputElement} field
   */
  async #rename(label, field) {
    const name = field.value;
    if (name === field.defaultValue) return;
    field.defaultValue = name;
    try {
      await api.renameClass(label, name);
      await this.#session.sync();
      this.#report("");
    } catch (error) {
      // The dialog may be closed by now.
      this.#session.changed(api.explain(error));
      this.#report(api.explain(error), true);
      field.value = field.defaultValue = this.#session.className(label);
    }
  }

  /** @param {string} text */
  #report(text, failed = false) {
    const report = byId("settings-report");
    setText(report, text);
    report.classList.toggle("failed", failed);
  }
}
