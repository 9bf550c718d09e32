// Calls to the service, and the pass that they carry.

const STORED = "rungway.pass";

export class Refusal extends Error {
  /** @param {{status: number, detail: string, errors?: object[]}} problem */
  constructor({ status, detail, errors }) {
    super(detail);
    Object.assign(this, { status, errors });
  }
}

/** @returns {{token: string, name: string, read_only: boolean, expires_at: number} | null} */
export const user = () => JSON.parse(localStorage.getItem(STORED));

/**
 * Trades a token, or a pass, for a new pass. The token itself is never kept.
 * @param {string} token
 */
export async function signIn(token) {
  const response = await request("POST", "/passes", undefined, {
    Authorization: `Bearer ${token}`,
  });
  localStorage.setItem(STORED, await response.text());
}

export const signOut = () => localStorage.removeItem(STORED);

/**
 * @param {string} method @param {string} path @param {BodyInit} [body] @param {object} [headers]
 * @returns {Promise<Response>}
 */
export async function request(method, path, body, headers) {
  const response = await fetch(`api/v1${path}`, {
    method,
    body,
    headers: { Authorization: `Bearer ${user()?.token}`, ...headers },
  }).catch(() => {
    throw new Refusal({ status: 503, detail: "The service does not answer." });
  });
  if (response.ok) return response;
  const unexplained = { status: response.status, detail: `The answer was ${response.status}.` };
  throw new Refusal({ ...unexplained, ...(await response.json().catch(() => ({}))) });
}

/** @param {string} path @returns {Promise<any>} */
export const get = async (path) => (await request("GET", path)).json();

/** @param {string} path @returns {Promise<string>} */
export const getText = async (path) => (await request("GET", path)).text();

/** @param {string} path @returns {Promise<any[]>} The items of all its pages. */
export async function getAll(path) {
  const items = [];
  for (let cursor = 0; cursor !== null;) {
    const page = await get(`${path}?limit=1000&cursor=${cursor}`);
    items.push(...page.items);
    cursor = page.next;
  }
  return items;
}

const remembered = new Map();

/**
 * Asks again only once `version` has changed.
 * @param {string} path @param {string} version @param {(path: string) => Promise<any>} [read]
 * @returns {Promise<any>}
 */
export function getOnce(path, version, read = get) {
  let entry = remembered.get(path);
  if (entry?.version !== version) {
    entry = { version, answer: read(path) };
    entry.answer.catch(() => remembered.delete(path));
  }
  remembered.delete(path);
  remembered.set(path, entry);
  if (remembered.size > 30) remembered.delete(remembered.keys().next().value);
  return entry.answer;
}
