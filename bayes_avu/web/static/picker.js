/**
 * @import {Label} from "./api.js"
 * @import {Keys} from "./keys.js"
 * @import {Session} from "./session.js"
 */
import { explain } from "./api.js";
import { byId, make, setText, swatch } from "./dom.js";

/** The list of classes, with a field that finds one or adds one. */
export class Picker {
  #field = byId("search", HTMLInputElement);
  #list = byId("choices");
  #session;
  #keys;
  #assign;
  #listed = "";
  #highlighted = 0;

  /**
   * @param {Session} session
   * @param {Keys} keys
   * @param {(label: Label) => void} assign
   */
  constructor(session, keys, assign) {
    this.#session = session;
    this.#keys = keys;
    this.#assign = assign;
    this.#field.oninput = () => {
      this.#highlighted = 0;
      session.changed();
    };
    this.#field.onkeydown = (event) => this.#onKey(event);
    keys.addEventListener("change", () => {
      this.#listed = "";
    });
  }

  focus() {
    this.#field.focus();
  }

  /** @param {Label | null} suggestion */
  draw(suggestion) {
    const { classes } = this.#session;
    const query = this.#field.value.trim();
    const advice = [
      "There are no classes yet. Type what this picture shows, and press Enter.",
      `For another class, press ${this.#keys.keyFor("search")} and type its name.`,
    ][classes.length];
    setText(byId("first-classes"), advice ?? "");
    byId("first-classes").hidden = !advice || query !== "";
    const listed = JSON.stringify([classes, query]);
    if (listed !== this.#listed) this.#list.replaceChildren(...this.#makeChoices(query));
    this.#listed = listed;
    for (const [index, choice] of [...this.#list.querySelectorAll("button")].entries()) {
      choice.classList.toggle("highlighted", query !== "" && index === this.#highlighted);
      choice.classList.toggle("suggested", choice.value === String(suggestion));
    }
  }

  /** @param {string} query */
  #makeChoices(query) {
    const wanted = folded(query);
    const names = this.#session.classes.map(folded);
    const rank = (/** @type {Label} */ label) =>
      [
        this.#session.classes[label] === query,
        !query || names[label] === wanted,
        names[label].startsWith(wanted),
        names[label].includes(wanted),
      ].indexOf(true);
    const labels = [...names.keys()].filter((label) => rank(label) >= 0);
    const choices = labels
      .sort((a, b) => rank(a) - rank(b))
      .map((label) => {
        const name = this.#session.className(label);
        const choice = makeChoice(name, () => this.#choose(label));
        Object.assign(choice, { value: String(label), title: name }).prepend(swatch(label));
        choice.append(make("kbd", {}, this.#keys.keyFor(label)));
        return choice;
      });
    if (query && !this.#session.classes.includes(query)) {
      choices.push(makeChoice(`Label as a new class, “${query}”`, () => this.#add(query)));
    }
    return choices;
  }

  /** @param {KeyboardEvent} event */
  #onKey(event) {
    if (event.isComposing) return;
    const choices = this.#list.querySelectorAll("button");
    const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    if (event.key === "Escape") {
      this.#leave();
    } else if (event.key === "Enter" && !event.repeat && this.#field.value.trim()) {
      choices[this.#highlighted]?.click();
    } else if (step) {
      event.preventDefault();
      this.#highlighted = Math.min(Math.max(this.#highlighted + step, 0), choices.length - 1);
      choices[this.#highlighted]?.scrollIntoView({ block: "nearest" });
      this.#session.changed();
    }
  }

  /** @param {Label} label */
  #choose(label) {
    if (this.#field.value) this.#leave();
    this.#assign(label);
  }

  /** @param {string} name */
  async #add(name) {
    this.#leave();
    try {
      const { label, notice } = await this.#session.addClass(name);
      this.#assign(label);
      this.#session.changed(notice || undefined);
    } catch (error) {
      this.#session.changed(explain(error));
    }
  }

  #leave() {
    this.#field.value = "";
    byId("work").focus();
    this.#session.changed();
  }
}

/**
 * Without case and accents.
 * @param {string} text
 */
const folded = (text) => text.normalize("NFD").replace(/\p{M}/gu, "").toLowerCase();

/**
 * @param {string} text
 * @param {() => void} onclick
 */
const makeChoice = (text, onclick) =>
  make("button", { type: "button", className: "choice", onclick }, make("span", {}, text));
