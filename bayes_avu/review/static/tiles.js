/**
 * @import {Checksum, Label} from "./api.js"
 * @import {Pictures} from "./pictures.js"
 * @import {Session} from "./session.js"
 * @import {Shown} from "./sight.js"
 * @import {Viewer} from "./viewer.js"
 *
 * @typedef {object} Tile
 * @property {Checksum} image
 * @property {string} name
 * @property {Label | null} label
 * @property {boolean} byPerson
 */
import { byId, make, setText, showPane, swatch } from "./dom.js";

/** A grid of labelled pictures, with a cursor and a selection. The cursor's can be enlarged. */
export class Tiles {
  /** Whether the picture at the cursor fills the pane. */
  enlarged = false;

  #pane = byId("tiles");
  #session;
  #pictures;
  #viewer;
  /** @type {Tile[]} */
  #tiles = [];
  #cursor = 0;
  /** @type {Set<Checksum>} */
  #selected = new Set();

  /**
   * @param {Session} session
   * @param {Pictures} pictures
   * @param {Viewer} viewer
   */
  constructor(session, pictures, viewer) {
    this.#session = session;
    this.#pictures = pictures;
    this.#viewer = viewer;
  }

  /** The tiles that a class's key applies to: the selected ones, or the one at the cursor. */
  get targets() {
    const selected = this.#tiles.filter(({ image }) => this.#selected.has(image));
    if (selected.length > 0 && !this.enlarged) return selected;
    return this.#tiles.slice(this.#cursor, this.#cursor + 1);
  }

  /** @returns {Shown[]} */
  get shown() {
    if (this.#pane.hidden) return [];
    return this.#tiles.flatMap(({ image, label, byPerson }, index) => {
      const visible = this.#pictures.get(image, "tile") !== null;
      if (!visible && !this.#pictures.failure(image, "tile")) return [];
      return { image, visible, as: `tile ${index}, ${byPerson ? "answered" : label}` };
    });
  }

  get cursorTitle() {
    return this.#pane.children[this.#cursor]?.getAttribute("title") ?? "";
  }

  /** @param {Tile[]} tiles */
  show(tiles) {
    const images = tiles.map(({ image }) => image);
    const moved = images.join() !== this.#tiles.map(({ image }) => image).join();
    if (moved) {
      // A cursor that has left the first tile follows its picture.
      this.#cursor &&= Math.max(images.indexOf(this.#tiles[this.#cursor]?.image), 0);
      this.#selected = new Set(images.filter((image) => this.#selected.has(image)));
      this.#pane.replaceChildren(...images.map((_, index) => this.#makeCell(index)));
      this.#pane.scrollTop = 0;
    }
    this.#tiles = tiles;
    for (const [index, tile] of tiles.entries()) this.#draw(this.#pane.children[index], tile);
    this.#pane.setAttribute("aria-activedescendant", `tile-${this.#cursor}`);
    if (this.enlarged) this.#viewer.show(tiles[this.#cursor]);
    else showPane("tiles");
  }

  reset() {
    this.#tiles = [];
    this.#selected.clear();
    this.enlarged = false;
  }

  /** After an answer: ends a selection, or else goes to the next picture. */
  advance() {
    if (this.#selected.size > 0 && !this.enlarged) this.#selected.clear();
    else this.#moveTo(this.#cursor + 1);
  }

  /** @param {Checksum} image */
  pointAt(image) {
    this.#moveTo(this.#tiles.findIndex((tile) => tile.image === image));
  }

  /**
   * @param {number} right
   * @param {number} down
   * @param {boolean} selecting
   */
  move(right, down, selecting) {
    if (this.enlarged && this.#viewer.pan(right, down)) return;
    const columns = getComputedStyle(this.#pane).gridTemplateColumns.split(" ").length;
    const from = this.#cursor;
    this.#moveTo(from + right + down * (this.enlarged ? 1 : columns));
    if (selecting) this.#selectFrom(from);
  }

  toggleSelected() {
    const tile = this.#tiles[this.#cursor];
    if (tile && !this.#selected.delete(tile.image)) this.#selected.add(tile.image);
  }

  /** Leaves the enlarged picture, or else ends the selection. */
  escape() {
    if (!this.enlarged) this.#selected.clear();
    this.enlarged = false;
  }

  /** @param {number} index */
  #moveTo(index) {
    if (index < 0 || index >= this.#tiles.length) return;
    this.#cursor = index;
    this.#pane.children[index].scrollIntoView({ block: "nearest" });
  }

  /** @param {number} from */
  #selectFrom(from) {
    const range = this.#tiles.slice(Math.min(from, this.#cursor), Math.max(from, this.#cursor) + 1);
    for (const { image } of range) this.#selected.add(image);
  }

  /** @param {number} index */
  #makeCell(index) {
    const cell = make(
      "div",
      { id: `tile-${index}`, className: "tile", role: "option" },
      make("div", { className: "thumbnail" }),
      make("p", {}),
    );
    cell.onclick = (event) => {
      const from = this.#cursor;
      this.#moveTo(index);
      if (event.shiftKey) this.#selectFrom(from);
      else if (event.ctrlKey || event.metaKey) this.toggleSelected();
      else this.#selected.clear();
      this.#session.changed();
    };
    cell.ondblclick = () => {
      this.enlarged = true;
      this.#session.changed();
    };
    return cell;
  }

  /**
   * @param {Element} cell
   * @param {Tile} tile
   */
  #draw(cell, tile) {
    const [thumbnail, caption] = cell.children;
    const picture = this.#pictures.get(tile.image, "tile");
    if (!picture) setText(thumbnail, this.#pictures.failure(tile.image, "tile"));
    else if (picture !== thumbnail.firstChild) thumbnail.replaceChildren(picture);
    cell.classList.toggle("cursor", tile === this.#tiles[this.#cursor]);
    cell.ariaSelected = String(this.#selected.has(tile.image));

    const name = tile.label === null ? "No label" : this.#session.className(tile.label);
    const description = `${name}${tile.byPerson ? ", by you" : ""} · ${tile.name}`;
    if (cell.getAttribute("title") === description && typeof tile.label !== "string") return;
    cell.setAttribute("title", description);
    caption.className = tile.label === null ? "faint" : "";
    caption.replaceChildren(
      tile.label === null ? "" : swatch(this.#session.numbered(tile.label)),
      make("span", {}, name),
      tile.byPerson ? make("small", {}, "you") : "",
    );
  }
}
