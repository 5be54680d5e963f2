/**
 * @import {Result} from "./api.js"
 * @import {BrowseView} from "./browse.js"
 * @import {Frame, Parts} from "./view.js"
 */
import * as api from "./api.js";
import { byId, make, number, setText, showMessage, showPane, swatch } from "./dom.js";
import { View } from "./view.js";

const FRESH_MS = 3000;

/** The last screen: the statement, the counts by class and the downloads. */
export class ResultView extends View {
  #browse;
  /** @type {unknown} Each exchange brings a new progress, and so a new result. */
  #fetchedFor = null;
  #fetchedAt = -Infinity;
  #tabulated = "";

  /**
   * @param {Parts} parts
   * @param {BrowseView} browse
   */
  constructor(parts, browse) {
    super(parts);
    this.#browse = browse;
    byId("copy-to-folders").onclick = () => this.#copyToFolders();
  }

  /** @returns {Frame} */
  draw() {
    const { progress, failure, outbox } = this.session;
    if (progress !== this.#fetchedFor) {
      this.#fetchedFor = progress;
      // The session reports a lost connection.
      api.result().then((result) => this.#fill(result), console.warn);
    }
    // An old statement, or one that lacks unsent answers, may claim what no longer holds.
    const fresh = !byId("result").hidden || performance.now() < this.#fetchedAt + FRESH_MS;
    if (fresh && outbox.size === 0) showPane("result");
    else showMessage(failure ? api.explain(failure) : "");
    return { wide: true };
  }

  /** @param {Result} result */
  #fill({ text, counts, unlabelled, saved }) {
    const [verdict, ...sentences] = text.split(". ");
    setText(byId("verdict"), verdict);
    setText(byId("statement"), sentences.join(". "));
    setText(byId("saved"), saved);

    const table = JSON.stringify([counts, unlabelled, this.session.classes]);
    if (table !== this.#tabulated) this.#tabulate(counts, unlabelled);
    this.#tabulated = table;
    this.#fetchedAt = performance.now();
    this.session.changed();
  }

  /**
   * @param {Result["counts"]} counts
   * @param {number} unlabelled
   */
  #tabulate(counts, unlabelled) {
    const largest = Math.max(1, ...counts.map(({ person, model }) => person + model));
    const cell = (/** @type {number} */ value) => make("td", {}, number(value));
    const rows = counts.map(({ label, person, model }) => {
      const name = make(
        "button",
        { type: "button", title: "Browse", onclick: () => this.#browse.openAt(label) },
        swatch(label),
        make("span", {}, this.session.className(label)),
      );
      const bars = [person, model].map((value) => {
        const bar = make("i", {});
        bar.style.width = `${(100 * value) / largest}%`;
        return bar;
      });
      const chart = make("td", {}, make("div", { className: "bars" }, ...bars));
      return make(
        "tr",
        {},
        make("th", {}, name),
        chart,
        ...[person, model, person + model].map(cell),
      );
    });
    if (unlabelled > 0) {
      const name = make("th", { colSpan: 4 }, "No label yet");
      rows.push(make("tr", { className: "faint" }, name, cell(unlabelled)));
    }
    byId("counts").replaceChildren(...rows);
  }

  async #copyToFolders() {
    const report = byId("copied");
    setText(report, "Copying…");
    const done = api.copyToFolders().then(({ folder }) => `The copies are in ${folder}.`);
    setText(report, await done.catch(api.explain));
  }
}
