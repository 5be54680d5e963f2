/**
 * @import {Label} from "./api.js"
 * @import {Keys} from "./keys.js"
 * @import {Session} from "./session.js"
 * @import {Sight} from "./sight.js"
 */
import { CANNOT_TELL } from "./api.js";
import { byId, make, setText, swatch } from "./dom.js";

/** The list of classes, with a field that finds one or adds one. */
export class Picker {
  #field = byId("search", HTMLInputElement);
  #list = byId("choices");
  #session;
  #keys;
  #sight;
  #assign;
  #listed = "";
  #highlighted = 0;
  /** @type {number | null} A typed answer is one long press, from its first letter. */
  #typingSince = null;

  /**
   * @param {Session} session
   * @param {Keys} keys
   * @param {Sight} sight
   * @param {(label: Label) => boolean} assign Says whether the answer counted.
   */
  constructor(session, keys, sight, assign) {
    this.#session = session;
    this.#keys = keys;
    this.#sight = sight;
    this.#assign = assign;
    this.#field.oninput = ({ timeStamp }) => {
      this.#typingSince = this.#field.value ? (this.#typingSince ?? timeStamp) : null;
      this.#highlighted = 0;
      session.changed();
    };
    this.#field.onkeydown = (event) => this.#onKey(event);
  }

  focus() {
    this.#field.focus();
  }

  /** @param {number | null} suggestion */
  draw(suggestion) {
    const { classes } = this.#session;
    const query = this.#field.value.trim().normalize();
    const advice = [
      "There are no classes yet. Type what this picture shows, and press Enter.",
      `For another class, press ${this.#keys.keyFor("search")} and type its name.`,
    ][classes.length];
    setText(byId("first-classes"), advice ?? "");
    byId("first-classes").hidden = !advice || query !== "";
    const listed = JSON.stringify([classes, query, this.#session.chosenKeys]);
    if (listed !== this.#listed) this.#list.replaceChildren(...this.#makeChoices(query));
    this.#listed = listed;
    for (const [index, choice] of [...this.#list.querySelectorAll("button")].entries()) {
      choice.classList.toggle("highlighted", query !== "" && index === this.#highlighted);
      choice.classList.toggle("suggested", choice.value === String(suggestion));
    }
  }

  /**
   * The first choice, which Enter takes, is always the name as it was typed.
   * @param {string} query
   */
  #makeChoices(query) {
    const rank = (/** @type {number} */ label) => {
      const name = this.#session.className(label);
      return [
        name === query,
        !query || name.toLowerCase() === query.toLowerCase(),
        folded(name).startsWith(folded(query)),
        folded(name).includes(folded(query)),
      ].indexOf(true);
    };
    const labels = [...this.#session.classes.keys(), ...(query ? [CANNOT_TELL] : [])]
      .filter((label) => rank(label) >= 0)
      .sort((a, b) => rank(a) - rank(b));
    const choices = labels.map((label) => {
      const choice = makeChoice(this.#session.className(label), () => this.#choose(label));
      choice.value = String(label);
      choice.prepend(swatch(label));
      choice.append(make("kbd", {}, this.#keys.keyFor(label)));
      return choice;
    });
    if (query && !labels.some((label) => rank(label) <= 1)) {
      choices.unshift(makeChoice(`Label as a new class, “${query}”`, () => this.#choose(query)));
    }
    return choices;
  }

  /** @param {KeyboardEvent} event */
  #onKey(event) {
    // Safari ends a composition before it reports the Enter that ended it.
    if (event.isComposing || event.keyCode === 229) return;
    const choices = this.#list.querySelectorAll("button");
    const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    if (event.key === "Escape") {
      this.#leave();
    } else if (event.key === "Enter" && !event.repeat && this.#field.value.trim()) {
      this.#sight.pressBegan = this.#typingSince ?? event.timeStamp;
      this.#typingSince = null;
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
    if (this.#assign(label) && this.#field.value) this.#leave();
  }

  #leave() {
    this.#field.value = "";
    this.#typingSince = null;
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
