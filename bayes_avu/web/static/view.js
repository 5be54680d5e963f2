/**
 * @import {Label} from "./api.js"
 * @import {Pictures} from "./pictures.js"
 * @import {Session} from "./session.js"
 * @import {Tiles} from "./tiles.js"
 * @import {Viewer} from "./viewer.js"
 *
 * @typedef {object} Parts What the views share.
 * @property {Session} session
 * @property {Pictures} pictures
 * @property {Viewer} viewer
 * @property {Tiles} tiles
 * @property {(view: View) => void} open Switches to a view, unless it is open.
 *
 * @typedef {object} Frame What a view wants shown around its pane.
 * @property {string} [caption]
 * @property {string} [confirm] The words on the main button, if there is one.
 * @property {Label | null} [suggestion]
 * @property {boolean} [wide] There is nothing to label, so the classes give way.
 */

/** One way to use the middle of the page. By default it does nothing at a key. */
export class View {
  /** How many questions the view needs at hand. */
  wanted = 0;

  /** @param {Parts} parts */
  constructor(parts) {
    this.session = parts.session;
    this.pictures = parts.pictures;
    this.viewer = parts.viewer;
    this.tiles = parts.tiles;
    this.open = () => parts.open(this);
  }

  enter() {}

  /** @returns {Frame} */
  draw() {
    return {};
  }

  /** @param {Label} _label */
  assign(_label) {}

  confirm() {}

  /** @param {number} _direction Forward is 1, and back is -1. */
  turnPage(_direction) {}
}
