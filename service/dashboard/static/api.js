// Requests to the service, and the pass that authenticates them.

import { required } from "./values.js";

/** @import { Page, Pass, Problem, Route } from "../types.js" */

const PASS_KEY = "rungway.pass";

export class ApiError extends Error {
  /** @param {Problem} problem */
  constructor({ status, detail, errors }) {
    super(detail);
    this.status = status;
    this.errors = errors;
  }
}

/**
 * Return the signed-in user's pass.
 * @returns {Pass | null}
 */
export const user = () => JSON.parse(localStorage.getItem(PASS_KEY) ?? "null");

/**
 * Exchange a token or a pass for a new pass. The token itself is never stored.
 * @param {string} token
 */
export async function signIn(token) {
  const response = await request("POST", "/passes", undefined, {
    Authorization: `Bearer ${token}`,
  });
  localStorage.setItem(PASS_KEY, await response.text());
}

export const signOut = () => localStorage.removeItem(PASS_KEY);

/** Drop all that was loaded or typed, as another user is not to see it. */
export function forgetUser() {
  sessionStorage.clear();
  cache.clear();
}

/**
 * Send a request to the API, and throw an `ApiError` unless it succeeds.
 * @param {string} method
 * @param {string} path
 * @param {BodyInit} [body]
 * @param {Record<string, string>} [headers]
 * @returns {Promise<Response>}
 */
export async function request(method, path, body, headers) {
  const response = await fetch(`api/v1${path}`, {
    method,
    body,
    headers: { Authorization: `Bearer ${user()?.token}`, ...headers },
  }).catch(() => {
    throw new ApiError({ status: 503, detail: "The service does not answer." });
  });
  if (response.ok) return response;
  const unexplained = {
    status: response.status,
    detail: `The service answered with status ${response.status}.`,
  };
  throw new ApiError({ ...unexplained, ...(await response.json().catch(() => ({}))) });
}

/**
 * Fetch JSON. The caller declares the type that the route returns.
 * @template Body
 * @param {string} path
 * @returns {Promise<Body>}
 */
export const get = async (path) => (await request("GET", path)).json();

/**
 * Send JSON text, or a value as JSON, and return the answer's body if it has one.
 * @template Body
 * @param {"POST" | "PATCH" | "DELETE"} method
 * @param {string} path
 * @param {object | string} [body]
 * @returns {Promise<Body>}
 */
export async function send(method, path, body) {
  const text = typeof body === "object" ? JSON.stringify(body) : body;
  const response = await request(method, path, text, { "Content-Type": "application/json" });
  return JSON.parse((await response.text()) || "null");
}

/** @param {string} path */
export const getText = async (path) => (await request("GET", path)).text();

/**
 * Fetch the items of every page.
 * @template Item
 * @param {string} path
 * @returns {Promise<Item[]>}
 */
export async function getAll(path) {
  /** @type {Item[]} */
  const items = [];
  /** @type {string | null} */
  let cursor = "0";
  while (cursor !== null) {
    /** @type {Page<Item>} */
    const page = await get(`${path}?limit=1000&cursor=${cursor}`);
    items.push(...page.items);
    cursor = page.next;
  }
  return items;
}

/** @type {Map<string, {version: string, answer: Promise<unknown>}>} Least recently used first. */
const cache = new Map();

/**
 * Fetch a path, or reuse the last response if `version` has not changed.
 * @template Body
 * @param {string} path
 * @param {string} version
 * @param {(path: string) => Promise<Body>} [read]
 * @returns {Promise<Body>}
 */
export function getCached(path, version, read = get) {
  let entry = cache.get(path);
  if (entry?.version !== version) {
    entry = { version, answer: read(path) };
    entry.answer.catch(() => cache.delete(path));
  }
  cache.delete(path);
  cache.set(path, entry);
  if (cache.size > 30) cache.delete(required(cache.keys().next().value));
  return /** @type {Promise<Body>} */ (entry.answer);
}

/**
 * Return the last answer of a view's slow request, and ask again for the next redraw.
 * @template Body
 * @param {Route} route
 * @param {() => Promise<Body>} read
 * @returns {Body | undefined}
 */
export function latestOf({ viewState, refresh }, read) {
  /** @param {Body} answer */
  const keep = (answer) => {
    const isFirst = viewState.slowAnswer === undefined;
    viewState.slowAnswer = answer;
    if (isFirst) refresh();
  };
  viewState.slowRequest ??= read()
    .then(keep, () => null)
    .finally(() => (viewState.slowRequest = undefined));
  return /** @type {Body | undefined} */ (viewState.slowAnswer);
}
