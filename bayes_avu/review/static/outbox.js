/** @import {Checksum, Step} from "./api.js" */

// The path is the job's token, so jobs that take turns on one port stay apart.
const PREFIX = `${location.pathname}steps/`;
const MOST_AT_ONCE = 100;

/**
 * Uses the browser's storage, which may be blocked or full. The page works without it.
 * @template T
 * @param {() => T} use
 */
export function withStorage(use) {
  try {
    return use();
  } catch {
    return undefined;
  }
}

/**
 * Steps that the server has not acknowledged, oldest first. The browser stores them, so the next
 * tab to open sends what a closed one could not.
 */
export class Outbox {
  /** Whether the steps would outlast this tab. */
  durable = true;

  /** @type {Step[]} */
  #steps = (withStorage(() => Object.entries(localStorage)) ?? [])
    .filter(([key]) => key.startsWith(PREFIX))
    .map(([, step]) => JSON.parse(step))
    .sort((a, b) => a.at - b.at);
  #lastAt = 0;
  /** How many seconds the server's clock is ahead of this one, as across a tunnel. */
  #ahead = 0;

  /** How many images have unsent answers. */
  get size() {
    return new Set(this.#steps.flatMap(({ answers }) => Object.keys(answers))).size;
  }

  /** @param {Checksum} image */
  hasAnswerFor(image) {
    return this.#steps.findLast(({ answers }) => image in answers)?.undo === false;
  }

  /**
   * The server read its clock between the request and now. Only an offset that contradicts this is
   * changed, so a slow reply does no harm.
   * @param {number} serverTime In seconds.
   * @param {number} sentAt From `Date.now`.
   */
  setClock(serverTime, sentAt) {
    const least = serverTime - Date.now() / 1000;
    this.#ahead = Math.min(Math.max(this.#ahead, least), serverTime - sentAt / 1000);
  }

  /**
   * @param {Step["answers"]} answers
   * @param {boolean} undo
   */
  put(answers, undo) {
    this.#lastAt = Math.max(Date.now() / 1000 + this.#ahead, this.#lastAt + 0.002);
    const step = { at: this.#lastAt, undo, answers };
    this.#steps.push(step);
    const store = () => {
      localStorage.setItem(PREFIX + step.at, JSON.stringify(step));
      return true;
    };
    this.durable = withStorage(store) ?? false;
  }

  /** As many steps as fit one request. */
  batch() {
    return this.#steps.slice(0, MOST_AT_ONCE);
  }

  /** @param {Step[]} batch */
  acknowledge(batch) {
    this.#steps.splice(0, batch.length);
    for (const { at } of batch) withStorage(() => localStorage.removeItem(PREFIX + at));
  }
}
