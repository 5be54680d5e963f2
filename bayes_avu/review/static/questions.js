/**
 * @import {Label, Question} from "./api.js"
 * @import {ResultView} from "./result.js"
 * @import {Tile} from "./tiles.js"
 * @import {Frame, Parts} from "./view.js"
 */
import { counted, showMessage } from "./dom.js";
import { find } from "./session.js";
import { View } from "./view.js";

/** The job's questions, one large picture at a time. */
export class SingleView extends View {
  wanted = 4;

  #result;

  /**
   * @param {Parts} parts
   * @param {ResultView} result Shown once no question is left.
   */
  constructor(parts, result) {
    super(parts);
    this.#result = result;
  }

  /** @returns {Frame} */
  draw() {
    const { questions, progress, failure } = this.session;
    const [question] = questions;
    if (!question) {
      if (progress?.stage === "done") return this.#result.draw();
      if (failure) showMessage("More pictures will come when the connection is back.");
      else if (progress?.error) showMessage("There is nothing more to ask for now.");
      else showMessage("Finding the next pictures…");
      return {};
    }
    this.viewer.show(question);
    for (const { image } of questions.slice(1, 4)) this.pictures.get(image, "screen");
    const { name, suggestion, blind } = question;
    return {
      caption: blind ? `Spot check · ${name}` : name,
      blind,
      suggestion,
      confirm: suggestion === null ? "" : `Agree: ${this.session.className(suggestion)}`,
    };
  }

  /** @param {Label} label */
  assign(label) {
    const [question] = this.session.questions;
    const answers = question ? { [question.image]: label } : {};
    if (!this.sight.allows(answers)) return false;
    this.session.answer(answers, this.session.noticeOfLabelling(label, question.name), this.open);
    return true;
  }

  confirm() {
    const suggestion = this.session.questions[0]?.suggestion ?? null;
    if (suggestion !== null) this.assign(suggestion);
  }
}

/** Many questions at once: one corrects the odd ones out, each an answer, and confirms the rest. */
export class GridView extends SingleView {
  wanted = 18;

  /** @type {Tile[]} Empty while spot checks come, one by one: a place would give a label away. */
  #page = [];

  /** The suggestions that confirming would make answers. */
  get #confirmable() {
    return this.#page.flatMap(({ image, label, byPerson }) =>
      label === null || byPerson || !this.pictures.get(image, "tile") ? [] : [[image, label]],
    );
  }

  get #touched() {
    return this.#page.some(({ byPerson }) => byPerson);
  }

  enter() {
    this.#page = [];
  }

  /** @returns {Frame} */
  draw() {
    this.#fillPage();
    if (this.#page.length === 0) {
      this.tiles.reset();
      return super.draw();
    }
    this.tiles.show(this.#page);
    if (this.tiles.enlarged) return { caption: this.tiles.cursorTitle, blind: false };
    const count = this.#confirmable.length;
    const caption = this.#page.some(({ label, byPerson }) => label !== null && !byPerson)
      ? "These are the model's suggestions. Correct the wrong ones, then confirm."
      : "Label these pictures, then go on.";
    const goOn = this.#touched ? "Go on" : "";
    return { caption, blind: false, confirm: count ? `Confirm ${counted(count, "label")}` : goOn };
  }

  /** The page follows the job's questions until the person answers one. Then it only loses tiles. */
  #fillPage() {
    const { questions, classes } = this.session;
    const open = questions.filter(({ blind }) => !blind);
    if (this.#touched) {
      this.#page = this.#page.filter((tile) => tile.byPerson || find(open, tile));
      return;
    }
    const place = (/** @type {Question} */ { suggestion }) => suggestion ?? classes.length;
    this.#page = (questions[0]?.blind ? [] : open.slice(0, this.wanted))
      .sort((a, b) => place(a) - place(b) || a.image.localeCompare(b.image))
      .map(({ image, name, suggestion }) => ({ image, name, label: suggestion, byPerson: false }));
  }

  /** @param {Label} label */
  assign(label) {
    const page = this.#page;
    if (page.length === 0) return super.assign(label);
    return this.answerTiles(label, () => {
      this.#page = page;
    });
  }

  confirm() {
    const page = this.#page;
    if (page.length === 0) return super.confirm();
    const confirmable = this.#confirmable;
    const answers = Object.fromEntries(confirmable);
    if (confirmable.length > 0 && !this.sight.allows(answers)) return;
    this.#page = [];
    this.tiles.reset();
    if (confirmable.length === 0) return this.session.changed("");
    this.session.answer(answers, `Confirmed ${counted(confirmable.length, "label")}.`, () => {
      this.open();
      this.#page = page;
    });
  }
}
