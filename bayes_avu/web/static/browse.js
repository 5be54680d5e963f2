/**
 * @import {Label, Result} from "./api.js"
 * @import {Tile} from "./tiles.js"
 * @import {Frame, Parts} from "./view.js"
 */
import * as api from "./api.js";
import { byId, counted, make, number, showMessage } from "./dom.js";
import { View } from "./view.js";

const PAGE_SIZE = 36;

/** The labels that stand, class by class. A class's key corrects one at once. */
export class BrowseView extends View {
  #classMenu = byId("browsed-class", HTMLSelectElement);
  #sourceMenu = byId("browsed-source", HTMLSelectElement);
  /** @type {Result["counts"]} */
  #counts = [];
  /** @type {Label} */
  #label = 0;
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

  /** @param {Label} label */
  openAt(label) {
    this.#label = label;
    this.#sourceMenu.value = "all";
    this.open();
  }

  /** @returns {Frame} */
  draw() {
    if (this.#page.length === 0) {
      showMessage(this.#message);
      return {};
    }
    this.tiles.show(this.#page);
    const range = `${number(this.#start + 1)}–${number(this.#start + this.#page.length)}`;
    const caption = `${range} of ${number(this.#total(this.#label))}`;
    return { caption: this.tiles.enlarged ? this.tiles.cursorTitle : caption };
  }

  /** @param {Label} label */
  assign(label) {
    const { targets } = this.tiles;
    if (targets.length === 0) return;
    this.tiles.advance();
    // Undoing a repeated answer would take back the first.
    const changed = targets.filter((tile) => tile.label !== label || !tile.byPerson);
    if (changed.length === 0) return this.session.changed();

    const before = changed.map((tile) => ({ ...tile }));
    for (const tile of changed) Object.assign(tile, { label, byPerson: true });
    const [browsed, start, page] = [this.#label, this.#start, this.#page];
    this.session.answer(Object.fromEntries(changed.map(({ picture }) => [picture, label])), () => {
      for (const [index, tile] of changed.entries()) Object.assign(tile, before[index]);
      this.open();
      if (this.#page === page) this.tiles.pointAt(changed[0].picture);
      else this.#load(browsed, start);
    });
    const what = changed.length === 1 ? changed[0].name : counted(changed.length, "picture");
    this.session.changed(`Labelled as “${this.session.className(label)}”: ${what}`);
  }

  /**
   * Goes through a class's pages, and then on to the next class that has pictures.
   * @param {number} direction
   */
  turnPage(direction) {
    const label = this.#label;
    if (direction < 0 && this.#start > 0) {
      this.#load(label, Math.max(this.#start - PAGE_SIZE, 0));
    } else if (direction > 0 && this.#start + this.#page.length < this.#total(label)) {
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

  /** @param {Label} label */
  #total(label) {
    const { person = 0, model = 0 } = this.#counts.find((count) => count.label === label) ?? {};
    return { person, model }[this.#sourceMenu.value] ?? person + model;
  }

  /**
   * @param {Label} label
   * @param {number} start
   */
  async #load(label, start) {
    const load = ++this.#loads;
    [this.#label, this.#start, this.#page, this.#message] = [label, start, [], ""];
    try {
      await this.session.sync();
      if (this.session.classes.length === 0) label = api.CANNOT_TELL;
      const [result, labelled] = await Promise.all([
        api.result(),
        api.labelled(label, this.#sourceMenu.value, start, PAGE_SIZE),
      ]);
      if (load !== this.#loads) return;
      this.#counts = result.counts;
      this.#page = labelled.map(({ picture, name, source }) => {
        return { picture, name, label, byPerson: source === "person" };
      });
      this.#message = "No picture has this label yet.";
      this.#fillMenu(label);
    } catch (error) {
      this.#message = api.explain(error);
    }
    this.session.changed();
  }

  /** @param {Label} chosen */
  #fillMenu(chosen) {
    const options = this.#counts.map(({ label }) => {
      const text = `${this.session.className(label)} (${number(this.#total(label))})`;
      return make("option", { value: String(label), selected: label === chosen }, text);
    });
    this.#classMenu.replaceChildren(...options);
  }
}
