/** @import {Step} from "./api.js" */

// The path is the job's token, so jobs that take turns on one port stay apart.
const PREFIX = `${location.pathname}unsent/`;
const MOST_AT_ONCE = 100;

/**
 * Steps that the server has not acknowledged, oldest first. The browser stores them, so the next
 * tab to open sends what a closed one could not.
 */
export class Outbox {
  /** @type {Step[]} */
  #steps = Object.keys(localStorage)
    .filter((key) => key.startsWith(PREFIX))
    .sort()
    .map((key) => JSON.parse(localStorage[key]));
  #lastTime = 0;

  /** How many pictures have unsent answers. */
  get size() {
    return new Set(this.#steps.flatMap(({ answers }) => Object.keys(answers))).size;
  }

  /** @param {number} picture */
  hasAnswerFor(picture) {
    return this.#steps.findLast(({ answers }) => picture in answers)?.undo === false;
  }

  /**
   * @param {Step["answers"]} answers
   * @param {boolean} undo
   */
  put(answers, undo) {
    // The id starts with the time, so that stored steps sort into their order.
    this.#lastTime = Math.max(Date.now(), this.#lastTime + 1);
    const step = { id: `${this.#lastTime}-${crypto.randomUUID()}`, undo, answers };
    this.#steps.push(step);
    localStorage.setItem(PREFIX + step.id, JSON.stringify(step));
  }

  /** As many steps as fit one request. */
  batch() {
    return this.#steps.slice(0, MOST_AT_ONCE);
  }

  /** @param {Step[]} batch */
  acknowledge(batch) {
    this.#steps.splice(0, batch.length);
    for (const { id } of batch) localStorage.removeItem(PREFIX + id);
  }
}
