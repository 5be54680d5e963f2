/** @import {Checksum, ChosenKeys, Label, Progress, Question, Result, Step} from "./api.js" */
import * as api from "./api.js";
import { Outbox, withStorage } from "./outbox.js";

const POLL_MS = 1000;
const WAITING_POLL_MS = 250;
const TAB = `${location.pathname}tab`;

/**
 * This tab's side of the job: its questions, its unsent answers and its steps to undo. A key acts
 * here at once, and the server hears of it in the background. Fires "change" after what the person
 * did, and "reply" after an exchange with the server.
 */
export class Session extends EventTarget {
  /** @type {Progress | null} */
  progress = null;
  /** @type {Result | null} Never one that lacks an answer of this tab. */
  result = null;
  /** @type {ChosenKeys} */
  chosenKeys = {};
  /** How many questions to keep at hand. */
  wanted = 0;
  wantsResult = false;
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
  /** @type {Map<Label, number>} Of each name that a class has had. */
  #numbers = new Map();
  /** @type {ChosenKeys | null} */
  #unsentKeys = null;
  #tab = withStorage(() => sessionStorage.getItem(TAB)) ?? crypto.randomUUID();
  #lastExchange = Promise.resolve();
  #exchangeQueued = false;
  #timer = 0;

  constructor() {
    super();
    // A reload keeps the tab's id, and so its questions. A duplicated tab finds none to copy.
    withStorage(() => sessionStorage.removeItem(TAB));
    addEventListener("pagehide", () => withStorage(() => sessionStorage.setItem(TAB, this.#tab)));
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

  /**
   * A new class goes by its name until the server has given it a number.
   * @param {Label} label
   */
  numbered(label) {
    return this.#numbers.get(label) ?? label;
  }

  /** @param {Label} label */
  className(label) {
    const number = this.numbered(label);
    if (typeof number === "string") return number;
    return number === api.CANNOT_TELL ? "Cannot tell" : this.classes[number];
  }

  /** @param {string} name */
  noticeOfAdding(name) {
    if (this.classes.includes(name)) return "";
    const advice = " If pictures that you have labelled belong to it, correct them under Browse.";
    return `Added “${name}”.${this.progress?.answered ? advice : ""}`;
  }

  /**
   * @param {Label} label
   * @param {string} what
   */
  noticeOfLabelling(label, what) {
    if (typeof label === "string") return this.noticeOfAdding(label);
    return `Labelled as “${this.className(label)}”: ${what}`;
  }

  /** @param {string} [notice] */
  changed(notice = this.notice) {
    this.notice = notice;
    this.dispatchEvent(new Event("change"));
  }

  /**
   * @param {Step["answers"]} answers
   * @param {string} notice
   * @param {() => void} restore Puts the screen back as it was, if the answers are undone.
   * @param {{image: Checksum}[]} repeated Those that had this answer before, which an undo leaves.
   */
  answer(answers, notice, restore, repeated = []) {
    const answered = this.questions.filter(({ image }) => image in answers);
    this.#asked = this.#asked.filter(({ image }) => !(image in answers));
    this.#reopened = this.#reopened.filter(({ image }) => !(image in answers));
    for (const label of Object.values(answers)) this.#numbers.delete(label);
    this.#send(answers, false);
    this.#undoSteps.push(() => {
      const undone = Object.entries(answers)
        .filter(([image]) => !find(repeated, { image }))
        .map(([image, label]) => [image, this.numbered(label)]);
      this.#reopened.unshift(...answered.filter((question) => !find(this.#reopened, question)));
      this.#send(Object.fromEntries(undone), true);
      restore();
    });
    this.changed(notice);
  }

  undo() {
    if (!this.canUndo) return;
    this.#undoSteps.pop()?.();
    this.changed("Undone.");
  }

  /** @param {ChosenKeys} keys */
  chooseKeys(keys) {
    this.chosenKeys = keys;
    this.#unsentKeys = keys;
    this.sync();
    this.changed();
  }

  /** Sends what is unsent and fetches questions. Exchanges take turns, which keeps the order. */
  sync() {
    if (!this.#exchangeQueued) {
      this.#exchangeQueued = true;
      this.#lastExchange = this.#lastExchange.then(() => this.#exchange());
    }
    return this.#lastExchange;
  }

  /**
   * @param {Step["answers"]} answers
   * @param {boolean} undo
   */
  #send(answers, undo) {
    this.outbox.put(answers, undo);
    this.result = null;
    this.sync();
  }

  async #exchange() {
    this.#exchangeQueued = false;
    clearTimeout(this.#timer);
    const steps = this.outbox.batch();
    const keys = this.#unsentKeys;
    const sentAt = Date.now();
    try {
      const wants = { count: this.wanted, result: this.wantsResult };
      const reply = await api.exchange({ tab: this.#tab, steps, keys, ...wants });
      this.outbox.acknowledge(steps);
      this.outbox.setClock(reply.now, sentAt);
      if (keys === this.#unsentKeys) this.#unsentKeys = null;
      this.#take(reply);
      this.failure = null;
    } catch (error) {
      this.failure = error;
    }
    const waiting = !this.failure && this.progress?.stage === "waiting";
    this.#timer = setTimeout(() => this.sync(), waiting ? WAITING_POLL_MS : POLL_MS);
    this.dispatchEvent(new Event("reply"));
  }

  /**
   * The reply knows nothing of what the person did while it was on its way.
   * @param {api.Exchange} reply
   */
  #take({ progress, questions, refusals, keys, result }) {
    const asked = questions.filter(({ image }) => !this.outbox.hasAnswerFor(image));
    this.#reopened = this.#reopened
      .filter((question) => find(asked, question) || !find(this.#asked, question))
      .map((question) => steady(question, find(asked, question) ?? question));
    this.#asked = asked.map((question) => steady(find(this.#asked, question), question));
    this.progress = progress;
    this.result = this.outbox.size === 0 ? result : null;
    this.chosenKeys = this.#unsentKeys ?? keys;
    for (const [number, name] of progress.classes.entries()) this.#numbers.set(name, number);
    if (refusals.length > 0) this.notice = refusals.join(" ");
  }
}

/**
 * @template {{image: Checksum}} T
 * @param {T[]} items
 * @param {{image: Checksum}} wanted
 */
export const find = (items, wanted) => items.find(({ image }) => image === wanted.image);

/**
 * A suggestion may arrive late, but must not change under the eyes of someone who is about to
 * confirm it.
 * @param {Question | undefined} known
 * @param {Question} fresh
 */
const steady = (known, fresh) =>
  fresh.blind ? fresh : { ...fresh, suggestion: known?.suggestion ?? fresh.suggestion };
