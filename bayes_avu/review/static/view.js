/**
 * @import {Label} from "./api.js"
 * @import {Pictures} from "./pictures.js"
 * @import {Session} from "./session.js"
 * @import {Sight} from "./sight.js"
 * @import {Tiles} from "./tiles.js"
 * @import {Viewer} from "./viewer.js"
 *
 * @typedef {object} Parts What the views share.
 * @property {Session} session
 * @property {Sight} sight
 * @property {Pictures} pictures
 * @property {Viewer} viewer
 * @property {Tiles} tiles
 * @property {(view: View) => void} open Switches to a view, unless it is open.
 *
 * @typedef {object} Frame What a view wants shown around its pane.
 * @property {string} [caption]
 * @property {string} [confirm] The words on the main button, if there is one.
 * @property {number | null} [suggestion]
 * @property {boolean} [blind] Whether the question on the screen is a spot check.
 * @property {boolean} [wide] There is nothing to label, so the classes give way.
 */
import { counted } from "./dom.js";

/** One way to use the middle of the page. By default it does nothing at a key. */
export class View {
  /** How many questions the view needs at hand. */
  wanted = 0;
  wantsResult = false;

  /** @param {Parts} parts */
  constructor(parts) {
    this.session = parts.session;
    this.sight = parts.sight;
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

  /**
   * Answers for what is on the screen, and says whether that counted.
   * @param {Label} _label
   */
  assign(_label) {
    return false;
  }

  confirm() {}

  /** @param {number} _direction Forward is 1, and back is -1. */
  turnPage(_direction) {}

  /**
   * Answers for the selected tiles, which keep their places.
   * @param {Label} label
   * @param {() => void} restore Brings their page back, if the answer is undone.
   */
  answerTiles(label, restore) {
    const { targets } = this.tiles;
    const answers = Object.fromEntries(targets.map(({ image }) => [image, label]));
    if (!this.sight.allows(answers)) return false;
    const before = targets.map((tile) => ({ ...tile }));
    for (const tile of targets) Object.assign(tile, { label, byPerson: true });
    this.tiles.advance();
    const undo = () => {
      for (const [index, tile] of targets.entries()) Object.assign(tile, before[index]);
      this.open();
      restore();
      this.session.changed();
      this.tiles.pointAt(targets[0].image);
    };
    const repeated = before.filter(
      (tile) => tile.byPerson && tile.label !== null && this.session.numbered(tile.label) === label,
    );
    const what = targets.length === 1 ? targets[0].name : counted(targets.length, "picture");
    const notice = this.session.noticeOfLabelling(label, what);
    this.session.answer(answers, notice, undo, repeated);
    return true;
  }
}
