/** @import {Label, Progress, Question, Step} from "./api.js" */
import * as api from "./api.js";
import { Outbox } from "./outbox.js";

const POLL_MS = 1000;
const WAITING_POLL_MS = 250;
const TAB = `${location.pathname}tab`;

/**
 * This tab's side of the job: its questions, its unsent answers and its steps to undo. A key acts
 * here at once, and the server hears of it in the background. Fires "change".
 */
export class Session extends EventTarget {
  /** @type {Progress | null} */
  progress = null;
  /** How many questions to keep at hand. */
  wanted = 0;
  /** @type {unknown} Why the last exchange failed, if it did. */
  failure = null;
  /** The last thing that happened, in words. */
  notice = "";
  outbox = new Outbox();

  /** @type {Question[]} */
  #asked = [];
  /** @type {Question[]} Those whose answers were undone. They come before the others. */
  #reopened = [];
  /** @type {(() => void)[]} */
  #undoSteps = [];
  #tab = sessionStorage.getItem(TAB) ?? crypto.randomUUID();
  #lastExchange = Promise.resolve();
  #exchangeQueued = false;
  #timer = 0;

  constructor() {
    super();
    // A reload keeps the tab's id, and so its questions. A duplicated tab finds none to copy.
    sessionStorage.removeItem(TAB);
    addEventListener("pagehide", () => sessionStorage.setItem(TAB, this.#tab));
  }

  get questions() {
    return [...this.#reopened, ...this.#asked.filter((asked) => !find(this.#reopened, asked))];
  }

  get classes() {
    return this.progress?.classes ?? [];
  }

  get canUndo() {
    return this.#undoSteps.length > 0;
  }

  /** @param {Label} label */
  className(label) {
    return label === api.CANNOT_TELL ? "Cannot tell" : this.classes[label];
  }

  /** @param {string} [notice] */
  changed(notice = this.notice) {
    this.notice = notice;
    this.dispatchEvent(new Event("change"));
  }

  /**
   * @param {Step["answers"]} answers
   * @param {() => void} restore Puts the screen back as it was, if the answers are undone.
   */
  answer(answers, restore) {
    const answered = this.questions.filter(({ picture }) => picture in answers);
    this.#asked = this.#asked.filter(({ picture }) => !(picture in answers));
    this.#reopened = this.#reopened.filter(({ picture }) => !(picture in answers));
    this.outbox.put(answers, false);
    this.sync();
    this.remember(() => {
      this.#reopened.unshift(...answered);
      this.outbox.put(answers, true);
      this.sync();
      restore();
    });
  }

  /** @param {() => void} undoStep */
  remember(undoStep) {
    this.#undoSteps.push(undoStep);
  }

  undo() {
    if (!this.canUndo) return;
    this.#undoSteps.pop()?.();
    this.changed("Undone.");
  }

  /** @param {string} name */
  async addClass(name) {
    const known = this.classes.length;
    const { label } = await api.addClass(name);
    await this.sync();
    const advice =
      label === known && known > 0 && this.progress?.answered
        ? " If pictures that you have labelled belong to it, correct them under Browse."
        : "";
    return { label, notice: label < known ? "" : `Added “${this.className(label)}”.${advice}` };
  }

  /** Sends the unsent answers and fetches questions. Exchanges take turns, which keeps the order. */
  sync() {
    if (!this.#exchangeQueued) {
      this.#exchangeQueued = true;
      this.#lastExchange = this.#lastExchange.then(() => this.#exchange());
    }
    return this.#lastExchange;
  }

  async #exchange() {
    this.#exchangeQueued = false;
    clearTimeout(this.#timer);
    const steps = this.outbox.batch();
    try {
      const reply = await api.exchange({ tab: this.#tab, steps, count: this.wanted });
      this.outbox.acknowledge(steps);
      this.#take(reply);
      this.failure = null;
    } catch (error) {
      this.failure = error;
    }
    const waiting = !this.failure && this.progress?.stage === "waiting";
    this.#timer = setTimeout(() => this.sync(), waiting ? WAITING_POLL_MS : POLL_MS);
    this.changed();
  }

  /** @param {api.Exchange} reply */
  #take({ progress, questions, refusals }) {
    // The reply knows nothing of what was answered while it was on its way.
    const asked = questions.filter(({ picture }) => !this.outbox.hasAnswerFor(picture));
    this.#reopened = this.#reopened
      .filter((question) => find(asked, question) || !find(this.#asked, question))
      .map((question) => steady(question, find(asked, question) ?? question));
    this.#asked = asked.map((question) => steady(find(this.#asked, question), question));
    this.progress = progress;
    if (refusals.length > 0) this.notice = refusals.join(" ");
  }
}

/**
 * @param {Question[]} questions
 * @param {Question} wanted
 */
const find = (questions, wanted) => questions.find(({ picture }) => picture === wanted.picture);

/**
 * A suggestion must not change under the eyes of someone who is about to confirm it.
 * @param {Question | undefined} known
 * @param {Question} fresh
 */
const steady = (known, fresh) => (known && !fresh.blind ? known : fresh);
