/**
 * @import {Result} from "./api.js"
 * @import {BrowseView} from "./browse.js"
 * @import {Frame, Parts} from "./view.js"
 */
import * as api from "./api.js";
import { byId, make, number, setText, showMessage, showPane, swatch } from "./dom.js";
import { View } from "./view.js";

/** The last screen: the statement, the counts by class and the downloads. */
export class ResultView extends View {
  wantsResult = true;

  #browse;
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
    const { result, failure } = this.session;
    if (!result) {
      showMessage(failure ? api.explain(failure) : "");
      return { wide: true };
    }
    const { text, counts, unlabelled, saved } = result;
    const [verdict, ...sentences] = text.split(". ");
    setText(byId("verdict"), verdict);
    setText(byId("statement"), sentences.join(". "));
    setText(byId("saved"), saved);

    const table = JSON.stringify([counts, unlabelled, this.session.classes]);
    if (table !== this.#tabulated) this.#tabulate(counts, unlabelled);
    this.#tabulated = table;
    showPane("result");
    return { wide: true };
  }

  /**
   * @param {Result["counts"]} counts
   * @param {number} unlabelled
   */
  #tabulate(counts, unlabelled) {
    const largest = Math.max(1, ...counts.map(({ person, model }) => person + model));
    const cell = (/** @type {number} */ value) => make("td", {}, number(value));
    const rows = counts.map(({ label, person, model, missed }) => {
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
        make("td", { className: "missed" }, missed === undefined ? "" : number(missed)),
      );
    });
    if (unlabelled > 0) {
      const name = make("th", { colSpan: 4 }, "No label yet");
      rows.push(make("tr", { className: "faint" }, name, cell(unlabelled), make("td", {})));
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
