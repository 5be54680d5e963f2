// Joins the parts, and turns keys and clicks into their calls.

/**
 * @import {Action, Command} from "./keys.js"
 * @import {View} from "./view.js"
 */
import { CANNOT_TELL } from "./api.js";
import { BrowseView } from "./browse.js";
import { byId, make, setText } from "./dom.js";
import { Keys, keyOf, ZOOM_KEYS } from "./keys.js";
import { Picker } from "./picker.js";
import { Pictures } from "./pictures.js";
import { drawProgress, showProblems } from "./progress.js";
import { GridView, SingleView } from "./questions.js";
import { ResultView } from "./result.js";
import { Session } from "./session.js";
import { Settings } from "./settings.js";
import { Sight } from "./sight.js";
import { Tiles } from "./tiles.js";
import { Viewer } from "./viewer.js";

/** @type {Record<string, [right: number, down: number]>} */
const ARROWS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };

const session = new Session();
const keys = new Keys(session);
const sight = new Sight((notice) => session.changed(notice));
const pictures = new Pictures();
const viewer = new Viewer(pictures);
const tiles = new Tiles(session, pictures, viewer);
const picker = new Picker(session, keys, sight, (label) => view.assign(label));
const settings = new Settings(session, keys);

const parts = { session, sight, pictures, viewer, tiles, open };
const browse = new BrowseView(parts);
const result = new ResultView(parts, browse);
const single = new SingleView(parts, result);
const views = { single, grid: new GridView(parts, result), browse, result };
/** @type {View} */
let view = single;

const showsTiles = () => !byId("tiles").hidden;
const showsPicture = () => !byId("viewer").hidden;

/** @type {Record<Command, () => void>} */
const commands = {
  cannotTell: () => view.assign(CANNOT_TELL),
  undo: () => session.undo(),
  search: () => picker.focus(),
  zoom: () => {
    if (showsTiles() || tiles.enlarged) tiles.enlarged = !tiles.enlarged;
    else viewer.toggleZoom();
  },
  single: () => open(views.single),
  grid: () => open(views.grid),
  browse: () => open(views.browse),
  result: () => open(views.result),
  previousPage: () => view.turnPage(-1),
  nextPage: () => view.turnPage(1),
  settings: () => settings.open(),
};

/** @param {View} next */
function open(next) {
  if (next === view) return;
  view = next;
  tiles.reset();
  viewer.reset();
  session.wanted = view.wanted || single.wanted;
  session.wantsResult = view.wantsResult;
  session.sync();
  view.enter();
  byId("work").focus();
  session.changed("");
}

/** @param {Action} action */
function act(action) {
  if (typeof action === "number") view.assign(action);
  else commands[action]();
  draw();
}

/** @param {Event} [cause] */
function draw(cause) {
  if (!session.progress) return drawProgress(session);
  const { caption = "", confirm = "", suggestion = null, wide = false, blind } = view.draw();
  drawProgress(session, blind);
  if (!showsPicture()) viewer.reset();
  if (!showsTiles() && !showsPicture()) tiles.reset();
  sight.update([...viewer.shown, ...tiles.shown], cause?.type === "reply");
  for (const [command, hint] of hints) setText(hint, keys.keyFor(command));
  picker.draw(suggestion);
  document.body.classList.toggle("wide", wide);
  setText(byId("caption"), caption);
  setText(byId("notice"), session.notice);
  setText(byId("confirm-words"), confirm);
  byId("confirm").hidden = !confirm;
  byId("undo", HTMLButtonElement).disabled = !session.canUndo;
  byId("zoom", HTMLButtonElement).disabled = !showsTiles() && !showsPicture();
  byId("browsing").hidden = view !== browse;
  for (const [name, each] of Object.entries(views)) {
    document
      .querySelector(`[data-command=${name}]`)
      ?.setAttribute("aria-current", String(each === view));
  }
}

/** @param {KeyboardEvent} event */
function onKey(event) {
  if (!session.progress) return;
  const key = keyOf(event);
  const target = /** @type {Element} */ (event.target);
  // A held Enter would click the focused button again and again.
  if (event.repeat && key === "Enter") event.preventDefault();
  if (document.querySelector("dialog[open]") || target.matches("input")) return;
  if (target.matches("select")) {
    if (key === "Escape") byId("work").focus();
    return;
  }
  if ((key === "Enter" || key === " ") && target.matches("button, a")) return;

  const shortcut =
    (event.ctrlKey || event.metaKey || event.altKey) && !event.getModifierState("AltGraph");
  const undoes = key === "z" && !event.shiftKey && !event.altKey;
  const handler = shortcut ? undoes && once(event, () => session.undo()) : handlerFor(event);
  if (!handler) return;
  event.preventDefault();
  handler();
  draw();
}

/**
 * A held key acts once.
 * @param {KeyboardEvent} event
 * @param {() => void} handler
 */
const once = (event, handler) => () => event.repeat || handler();

/** @param {KeyboardEvent} event */
function handlerFor(event) {
  const key = keyOf(event);
  const action = keys.actionFor(key);
  const [arrow, zoom] = [ARROWS[key], ZOOM_KEYS.get(key)];
  if (action !== undefined) return once(event, () => act(action));
  if (!showsTiles() && !showsPicture()) return null;
  if (arrow && (showsTiles() || tiles.enlarged)) return () => tiles.move(...arrow, event.shiftKey);
  if (arrow) return () => viewer.pan(...arrow);
  if (zoom && showsPicture()) return () => viewer.zoomBy(zoom);
  if (key === " " && showsTiles()) return once(event, () => tiles.toggleSelected());
  if (key === "Enter") return once(event, () => (tiles.enlarged ? tiles.escape() : view.confirm()));
  if (key !== "Escape") return null;
  return () => {
    viewer.zoomBy(0);
    tiles.escape();
  };
}

const hints = [...document.querySelectorAll("[data-command]")].map((element) => {
  const command = /** @type {Command} */ (element.getAttribute("data-command"));
  element.addEventListener("click", () => act(command));
  return /** @type {const} */ ([command, element.appendChild(make("kbd", {}))]);
});
byId("confirm").onclick = () => view.confirm();
byId("show-problems").onclick = () => showProblems(session);

addEventListener("keydown", onKey);
// A button that kept the focus after a click or a dialog would take the next Enter for itself.
addEventListener("click", ({ detail }) => {
  if (detail > 0 && document.activeElement?.matches("body > :not(dialog) button"))
    byId("work").focus();
});
for (const dialog of document.querySelectorAll("dialog")) {
  dialog.onclose = () => {
    byId("work").focus();
    draw();
  };
}
addEventListener("resize", draw);
addEventListener("online", () => session.sync());
addEventListener("focus", () => session.sync());
addEventListener("beforeunload", (event) => {
  const { failure, outbox } = session;
  if (outbox.size > 0 && (failure || !outbox.durable)) event.preventDefault();
});
session.addEventListener("change", draw);
session.addEventListener("reply", draw);
pictures.addEventListener("change", draw);

session.wanted = view.wanted;
await session.sync();
if (session.progress && session.classes.length === 0) picker.focus();
