/**
 * @import {Label, Question} from "./api.js"
 * @import {ResultView} from "./result.js"
 * @import {Frame, Parts} from "./view.js"
 */
import { counted, showMessage } from "./dom.js";
import { View } from "./view.js";

// About a reaction time. A key that comes sooner was meant for the picture that went away.
const GRACE_MS = 600;

/** The job's questions, one large picture at a time. */
export class SingleView extends View {
  wanted = 4;

  /** @type {Question[]} */
  onScreen = [];
  #deafUntil = 0;
  #result;

  /**
   * @param {Parts} parts
   * @param {ResultView} result Shown once no question is left.
   */
  constructor(parts, result) {
    super(parts);
    this.#result = result;
  }

  get attentive() {
    return performance.now() >= this.#deafUntil;
  }

  enter() {
    this.onScreen = [];
  }

  /** @returns {Frame} */
  draw() {
    const { questions, progress, failure } = this.session;
    const [question] = questions;
    this.putOnScreen(questions.slice(0, 1));
    if (!question) {
      if (progress?.stage === "done") return this.#result.draw();
      if (failure) showMessage("More pictures will come when the connection is back.");
      else if (progress?.error) showMessage("There is nothing more to ask for now.");
      else showMessage("Finding the next pictures…");
      return {};
    }
    this.viewer.show(question);
    for (const { picture } of questions.slice(1, 4)) this.pictures.get(picture, "screen");
    const { name, suggestion, blind } = question;
    return {
      caption: blind ? `Spot check · ${name}` : name,
      suggestion,
      confirm: suggestion === null ? "" : `Agree: ${this.session.className(suggestion)}`,
    };
  }

  /** @param {Label} label */
  assign(label) {
    const [question] = this.onScreen;
    if (!question || !this.viewer.ready || !this.attentive) return;
    this.send({ [question.picture]: label });
    this.session.changed(`Labelled as “${this.session.className(label)}”: ${question.name}`);
  }

  confirm() {
    const suggestion = this.onScreen[0]?.suggestion ?? null;
    if (suggestion !== null) this.assign(suggestion);
  }

  /** @param {Record<number, Label>} answers */
  send(answers) {
    this.onScreen = [];
    this.session.answer(answers, () => {
      this.open();
      this.onScreen = [];
    });
  }

  /** @param {Question[]} questions */
  putOnScreen(questions) {
    const staying = new Set(questions.map(({ picture }) => picture));
    if (this.onScreen.some(({ picture }) => !staying.has(picture))) {
      this.#deafUntil = performance.now() + GRACE_MS;
    }
    this.onScreen = questions;
  }
}

/** Many questions at once: one corrects the odd ones out, and confirms the rest. */
export class GridView extends SingleView {
  wanted = 18;

  /** @type {Map<number, Label | undefined>} Labels that the person chose, and has not confirmed. */
  #drafts = new Map();

  /** Spot checks come one by one, since a place in the grid would give the model's label away. */
  get #gridded() {
    return this.session.questions[0]?.blind === false;
  }

  /** The tiles that confirming would answer for. */
  get #confirmable() {
    return this.onScreen.flatMap((question) => {
      const label = this.#drafts.get(question.picture) ?? question.suggestion;
      return label !== null && this.tiles.seen(question) ? [[question.picture, label]] : [];
    });
  }

  /** @returns {Frame} */
  draw() {
    if (!this.#gridded) return super.draw();
    const questions = this.session.questions.filter(({ blind }) => !blind).slice(0, this.wanted);
    const place = (/** @type {Question} */ q) => q.suggestion ?? this.session.classes.length;
    this.putOnScreen(questions.sort((a, b) => place(a) - place(b)));
    this.tiles.show(
      this.onScreen.map(({ picture, name, suggestion }) => {
        const draft = this.#drafts.get(picture);
        return { picture, name, label: draft ?? suggestion, byPerson: draft !== undefined };
      }),
    );
    const task = questions.some(({ suggestion }) => suggestion !== null)
      ? "These are the model's suggestions. Correct the wrong ones, then confirm."
      : "The model has no suggestions yet. Label the pictures, then confirm.";
    const count = this.#confirmable.length;
    return {
      caption: this.tiles.enlarged ? this.tiles.cursorTitle : task,
      confirm: count > 0 && !this.tiles.enlarged ? `Confirm ${counted(count, "label")}` : "",
    };
  }

  /** @param {Label} label */
  assign(label) {
    if (!this.#gridded) return super.assign(label);
    const pictures = this.tiles.targets.map(({ picture }) => picture);
    if (pictures.length === 0 || !this.attentive) return;
    const before = pictures.map((picture) => this.#drafts.get(picture));
    for (const picture of pictures) this.#drafts.set(picture, label);
    this.session.remember(() => {
      for (const [index, picture] of pictures.entries()) this.#drafts.set(picture, before[index]);
      this.open();
      this.tiles.pointAt(pictures[0]);
    });
    this.tiles.advance();
    this.session.changed("Your corrections count once you confirm.");
  }

  confirm() {
    if (!this.#gridded) return super.confirm();
    const answers = this.#confirmable;
    if (answers.length === 0 || !this.attentive) return;
    this.send(Object.fromEntries(answers));
    this.session.changed(`Confirmed ${counted(answers.length, "label")}.`);
  }
}
