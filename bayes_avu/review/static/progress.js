// The top of the page: the stage in plain words, what is left, and whatever went wrong.

/**
 * @import {Progress} from "./api.js"
 * @import {Session} from "./session.js"
 */
import * as api from "./api.js";
import { byId, counted, make, number, setText } from "./dom.js";

const STAGES = {
  teaching: ["Teaching the model.", "It asks about the pictures that it will learn most from."],
  waiting: ["The model is catching up.", "The next pictures will come by themselves."],
  checking: ["Spot checks.", "Random pictures test the model, so they have no suggestion."],
  finishing: ["Labelling the rest.", "The model cannot be trusted with these."],
  paused: ["Paused.", "The job goes on by itself once the pictures are back."],
  done: ["Done.", "You can still browse the labels, and correct any."],
};

/**
 * @param {Session} session
 * @param {boolean} [blind] Whether the question on the screen is a spot check, if there is one.
 */
export function drawProgress(session, blind) {
  const trouble = troubleOf(session);
  setText(byId("banner"), trouble);
  byId("banner").hidden = !trouble;

  const { progress } = session;
  if (!progress) return;
  const { title, answered, left, problems } = progress;
  // The words are about the picture below them, which may be ahead of the job's stage.
  const leftover = blind === false && progress.stage === "checking";
  const stage = blind ? "checking" : leftover ? "finishing" : progress.stage;
  document.title = `${title} · bayes-avu review`;
  setText(byId("title"), title);
  setText(byId("stage"), STAGES[stage][0]);
  setText(byId("stage-reason"), STAGES[stage][1]);
  setText(byId("tally"), tallyOf(progress));
  const share = left === null ? 0 : answered / Math.max(answered + left, 1);
  byId("bar", HTMLProgressElement).value = stage === "done" ? 1 : share;
  byId("show-problems").hidden = problems === 0;
  setText(byId("show-problems"), `${counted(problems, "image")} left out`);
}

/** @param {Session} session */
export async function showProblems(session) {
  try {
    const items = (await api.problems()).map(({ name, reason }) =>
      make("li", {}, make("strong", {}, name), make("span", {}, reason)),
    );
    const unlisted = (session.progress?.problems ?? 0) - items.length;
    if (unlisted > 0) items.push(make("li", {}, `And ${number(unlisted)} more.`));
    byId("problem-list").replaceChildren(...items);
    byId("problems", HTMLDialogElement).showModal();
  } catch (error) {
    session.changed(api.explain(error));
  }
}

/** @param {Progress} progress */
function tallyOf({ stage, total, prepared, answered, left }) {
  const parts = [`You labelled ${number(answered)} of ${number(total)}`];
  if (stage !== "done") {
    // An estimate should not look exact.
    const rough = left?.toLocaleString("en", { maximumSignificantDigits: 2 });
    parts.push(rough ? `about ${rough} left` : `at most ${number(total - answered)} left`);
  }
  if (prepared < total) parts.push(`the model has read ${Math.floor((100 * prepared) / total)}%`);
  return parts.join(" · ");
}

/** @param {Session} session */
function troubleOf({ failure, outbox, progress }) {
  if (!failure) return progress?.error ?? "";
  const keeper = outbox.durable ? "This browser" : "Keep this tab open, since only it";
  const kept =
    outbox.size > 0
      ? `${keeper} keeps ${counted(outbox.size, "answer")} to send.`
      : "All your answers are saved.";
  if (failure instanceof api.Refusal) return `${failure.message} ${kept}`;
  return `The connection is lost. ${kept} If the command has stopped, run it again, and this page will carry on.`;
}
