// The server's calls, and the shapes of their data. Addresses are relative, and so carry the token.

/**
 * @typedef {string} Checksum An image is its content, whatever its name or place in the folder.
 * @typedef {number | string} Label A class's number, CANNOT_TELL, or the name of a class to add.
 * @typedef {Record<string, string>} ChosenKeys By a command's name, or a class's number.
 *
 * @typedef {object} Step Answers that were given together, or taken back together.
 * @property {number} at When, in seconds on the server's clock. A step never overrules a later one.
 * @property {boolean} undo
 * @property {Record<Checksum, Label>} answers
 *
 * @typedef {object} Question
 * @property {Checksum} image
 * @property {string} name
 * @property {number | null} suggestion
 * @property {boolean} blind A spot check, which has no suggestion.
 *
 * @typedef {object} Progress
 * @property {string} title
 * @property {"teaching" | "waiting" | "checking" | "finishing" | "paused" | "done"} stage
 * @property {string[]} classes
 * @property {number} total
 * @property {number} prepared How many pictures have their features.
 * @property {number} answered
 * @property {number | null} left An estimate of how many the person has still to label.
 * @property {number} problems
 * @property {string | null} error Why the work in the background has stopped.
 *
 * @typedef {object} Exchange
 * @property {Progress} progress
 * @property {Question[]} questions
 * @property {string[]} refusals Why answers could not be applied.
 * @property {ChosenKeys} keys
 * @property {Result | null} result If it was asked for, or the job is done.
 * @property {number} now The server's clock, in seconds.
 *
 * @typedef {object} Labelled
 * @property {Checksum} image
 * @property {string} name
 * @property {"person" | "model"} source
 *
 * @typedef {object} Result
 * @property {string} text The statement.
 * @property {number} unlabelled
 * @property {{label: number, person: number, model: number, missed?: number}[]} counts
 * @property {string} saved Where the result lies, in a sentence.
 */

export const CANNOT_TELL = -1;

/** The server got the request, and said no. */
export class Refusal extends Error {}

/**
 * @param {string} path
 * @param {object} [body] With a body, the request is a POST.
 * @param {AbortSignal} [signal]
 */
async function call(path, body, signal) {
  const post = body && {
    method: "POST",
    headers: { "Content-Type": "application/json" },
    body: JSON.stringify(body),
  };
  const response = await fetch(`api/${path}`, { ...post, signal });
  const reply = await response.json();
  if (!response.ok) throw new Refusal(reply.detail);
  return reply;
}

/** @param {unknown} error What a call threw. */
export const explain = (error) =>
  error instanceof Refusal
    ? error.message
    : "That needs the connection. Try again once it is back.";

/**
 * @param {{tab: string, steps: Step[], keys: ChosenKeys | null, count: number, result: boolean}} request
 * @returns {Promise<Exchange>}
 */
export const exchange = (request) => call("exchange", request, AbortSignal.timeout(10_000));

/**
 * @param {string} name
 * @returns {Promise<void>}
 */
export const addClass = (name) => call("classes", { name });

/**
 * @param {number} label
 * @param {string} name
 * @returns {Promise<void>}
 */
export const renameClass = (label, name) => call(`classes/${label}`, { name });

/**
 * @param {number} label
 * @param {string} source "person", "model" or "all".
 * @param {number} start
 * @param {number} count
 * @returns {Promise<Labelled[]>}
 */
export const labelled = (label, source, start, count) =>
  call(`labels?label=${label}&source=${source}&start=${start}&count=${count}`);

/** @returns {Promise<{name: string, reason: string}[]>} */
export const problems = () => call("problems");

/** @returns {Promise<{folder: string}>} */
export const copyToFolders = () => call("copies", {});
