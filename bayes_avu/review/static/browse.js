/**
 * @import {Label} from "./api.js"
 * @import {Tile} from "./tiles.js"
 * @import {Frame, Parts} from "./view.js"
 */
import * as api from "./api.js";
import { byId, make, number, showMessage } from "./dom.js";
import { View } from "./view.js";

const PAGE_SIZE = 36;

/** The labels that stand, class by class. A class's key corrects one at once. */
export class BrowseView extends View {
  wantsResult = true;

  #classMenu = byId("browsed-class", HTMLSelectElement);
  #sourceMenu = byId("browsed-source", HTMLSelectElement);
  /** @type {api.Result["counts"]} */
  #counts = [];
  #menuText = "";
  #label = 0;
  /** How many pictures had the label when the page was loaded. */
  #listed = 0;
  #start = 0;
  /** @type {Tile[]} A corrected picture keeps its place until the page is turned. */
  #page = [];
  #message = "";
  #loads = 0;

  /** @param {Parts} parts */
  constructor(parts) {
    super(parts);
    this.#classMenu.onchange = () => this.#load(Number(this.#classMenu.value), 0);
    this.#sourceMenu.onchange = () => this.#load(this.#label, 0);
  }

  enter() {
    this.#load(this.#label, 0);
  }

  /** @param {number} label */
  openAt(label) {
    this.#label = label;
    this.#sourceMenu.value = "all";
    this.open();
  }

  /** @returns {Frame} */
  draw() {
    this.#drawMenu();
    if (this.#page.length === 0) {
      showMessage(this.#message);
      return {};
    }
    this.tiles.show(this.#page);
    const range = `${number(this.#start + 1)}–${number(this.#start + this.#page.length)}`;
    const caption = `${range} of ${number(this.#listed)}`;
    return { caption: this.tiles.enlarged ? this.tiles.cursorTitle : caption };
  }

  /** @param {Label} label */
  assign(label) {
    const [browsed, start, page] = [this.#label, this.#start, this.#page];
    return this.answerTiles(label, () => {
      if (this.#page !== page) this.#load(browsed, start);
    });
  }

  /**
   * Goes through a class's pages, and then on to the next class that has pictures.
   * @param {number} direction
   */
  turnPage(direction) {
    const label = this.#label;
    if (direction < 0 && this.#start > 0) {
      this.#load(label, Math.max(this.#start - PAGE_SIZE, 0));
    } else if (direction > 0 && this.#start + this.#page.length < this.#listed) {
      const ofModel = this.#sourceMenu.value === "model";
      const staying = this.#page.filter((t) => t.label === label && !(ofModel && t.byPerson));
      this.#load(label, this.#start + staying.length);
    } else {
      const labels = this.#counts.map((count) => count.label);
      const filled = labels.filter((other) => other === label || this.#total(other) > 0);
      const next = filled.at((filled.indexOf(label) + direction) % filled.length);
      this.#load(next ?? label, 0);
    }
  }

  /** @param {number} label */
  #total(label) {
    const { person = 0, model = 0 } = this.#counts.find((count) => count.label === label) ?? {};
    return { person, model }[this.#sourceMenu.value] ?? person + model;
  }

  /**
   * @param {number} label
   * @param {number} start
   */
  async #load(label, start) {
    const load = ++this.#loads;
    if (this.session.classes.length === 0) label = api.CANNOT_TELL;
    [this.#label, this.#start, this.#page, this.#message] = [label, start, [], ""];
    this.session.changed();
    try {
      await this.session.sync();
      const labelled = await api.labelled(label, this.#sourceMenu.value, start, PAGE_SIZE);
      if (load !== this.#loads) return;
      this.#page = labelled.map(({ image, name, source }) => {
        return { image, name, label, byPerson: source === "person" };
      });
      this.#listed = this.#total(label);
      this.#message = "No picture has this label yet.";
    } catch (error) {
      this.#message = api.explain(error);
    }
    this.session.changed();
  }

  #drawMenu() {
    this.#counts = this.session.result?.counts ?? this.#counts;
    const options = this.#counts.map(({ label }) => {
      const text = `${this.session.className(label)} (${number(this.#total(label))})`;
      return make("option", { value: String(label), selected: label === this.#label }, text);
    });
    // New options would close a menu that is open.
    const menuText = JSON.stringify([this.#label, options.map(({ text }) => text)]);
    if (menuText !== this.#menuText) this.#classMenu.replaceChildren(...options);
    this.#menuText = menuText;
  }
}
