// An experiment's trials as rows: their columns, and filtering and sorting them.

import { get, getOnce } from "./api.js";
import { h } from "./dom.js";
import { count, counted, own, show } from "./format.js";

/**
 * @typedef {Record<string, any>} Row
 * @typedef {{key: string, name: string, of: (row: Row) => any}} Column
 * @typedef {{rows: Row[], columns: Column[], params: Column[], metrics: string[]}} Board
 */

const FIELDS = ["rank", "mean", "number", "state", "step", "seconds", "origin", "parent", "start"];
const TERM = /("[^"]*"|[^\s<>=!]+)\s*(<=|>=|!=|=|<|>)\s*("[^"]*"|\S*)|"[^"]*"|\S+/g;
const TESTS = {
  "=": (order) => order === 0,
  "!=": (order) => order !== 0,
  "<": (order) => order < 0,
  "<=": (order) => order <= 0,
  ">": (order) => order > 0,
  ">=": (order) => order >= 0,
};

/** Changes whenever a trial may have. @param {object} experiment @returns {string} */
export const versionOf = ({ state, steps, counts, best }) =>
  JSON.stringify([state, steps, counts, best?.metrics]);

/** @param {object} experiment @returns {Promise<Board>} */
export const loadBoard = (experiment) =>
  getOnce(`/dashboard/experiments/${experiment.id}/table`, versionOf(experiment), async (path) =>
    boardOf(experiment, await get(path)),
  );

/** @param {object} experiment @param {any[][]} table @returns {Board} */
function boardOf({ id, spec }, table) {
  const [names, metrics] = [new Set(Object.keys(spec.space)), new Set([spec.metric])];
  const rows = table.map(([fields, params, reported]) => {
    const row = { params, metrics: reported };
    FIELDS.forEach((field, place) => (row[field] = fields[place]));
    for (const name in params) names.add(name);
    for (const name in reported) metrics.add(name);
    return Object.assign(row, { id: `${id}-${row.number}`, value: own(reported, spec.metric) });
  });
  const field = (key, name = key) => ({ key, name, of: (row) => row[key] ?? undefined });
  const inside = (part) => (name) => ({
    key: `${part}.${name}`,
    name,
    of: (row) => own(row[part], name),
  });
  const params = [...names].map(inside("params")).filter(({ name, of }) => {
    const first = rows.length && show(of(rows[0]), 17);
    return own(spec.space, name)?.type || rows.some((row) => show(of(row), 17) !== first);
  });
  const sign = spec.mode === "min" ? 1 : -1;
  const mean = { key: "mean", name: "mean", of: (r) => (r.rank ? sign * r.mean : undefined) };
  const columns = [
    ...[field("rank"), field("number", "trial"), field("state"), field("step")],
    ...(spec.repeats > 1 ? [mean] : []),
    ...[field("value", spec.metric), ...params, ...[...metrics].slice(1).map(inside("metrics"))],
    field("seconds"),
  ];
  return { rows, columns, params, metrics: [...metrics] };
}

/**
 * Numbers by size, and before anything else.
 * @param {any} one
 * @param {any} other
 * @returns {number}
 */
function compare(one, other) {
  const [isNumber, isOtherNumber] = [typeof one === "number", typeof other === "number"];
  if (isNumber && isOtherNumber) return one - other;
  return isOtherNumber - isNumber || show(one).localeCompare(show(other));
}

/**
 * Terms such as `lr < 1e-3` must all hold. Any other word is looked for in every cell.
 * @param {Board} board @param {string} text @returns {{rows: Row[], problem?: string}}
 */
export function filtered({ rows, columns }, text) {
  for (const [word, subject, operator, given] of text.matchAll(TERM)) {
    if (!operator) {
      const sought = unquoted(word).toLowerCase();
      const has = (row) =>
        /^#\d+$/.test(word)
          ? `#${row.number}` === word
          : columns.some(({ of }) => show(of(row)).toLowerCase().includes(sought));
      rows = word === "and" ? rows : rows.filter(has);
      continue;
    }
    const name = unquoted(subject);
    const column = named(columns, name);
    if (!column) return { rows, problem: `There is no column named ${name}.` };
    const wanted = unquoted(given.replace(/^=/, ""));
    const holds = (value) => {
      const isEquality = operator === "=" || operator === "!=";
      if (isEquality && [show(value), show(value, 17)].includes(wanted)) return operator === "=";
      if (typeof value === "number")
        return TESTS[operator](value - Number(wanted.replace("#", "")));
      return operator === "!=";
    };
    if (wanted) rows = rows.filter((row) => holds(column.of(row)));
  }
  return { rows };
}

/** @param {string} text */
const unquoted = (text) => text.replace(/^"(.*)"$/, "$1");

/** @param {Column[]} columns @param {string} name */
const named = (columns, name) =>
  columns.find((column) => column.key === name) ?? columns.find((column) => column.name === name);

/**
 * The filter with these comparisons in place of the column's earlier ones.
 * @param {Board} board
 * @param {string} text
 * @param {Column} column
 * @param {[operator: string, value: string][]} comparisons
 */
export function refiltered({ columns }, text, column, comparisons) {
  const quoted = (text) => (/[\s<>=!]/.test(text) ? `"${text}"` : text);
  const name = named(columns, column.name) === column ? column.name : column.key;
  const others = [...text.matchAll(TERM)].filter(
    ([, subject]) => !subject || named(columns, unquoted(subject)) !== column,
  );
  const own = comparisons.map(([operator, value]) => `${quoted(name)}${operator}${quoted(value)}`);
  return [...others.map(([whole]) => whole), ...own].join(" ");
}

/**
 * Those with no value go last.
 * @param {Row[]} rows
 * @param {Column} column
 * @param {boolean} descends
 */
export function sorted(rows, { of }, descends) {
  const [known, unknown] = [true, false].map((is) =>
    rows.filter((r) => (of(r) !== undefined) === is),
  );
  return [...known.sort((a, b) => (descends ? -1 : 1) * compare(of(a), of(b))), ...unknown];
}

/**
 * The best half of `most`, and an even sample of the rest.
 * @param {Row[]} rows
 * @param {number} most
 */
export function sample(rows, most) {
  const stride = Math.ceil((rows.length - most / 2) / (most / 2));
  return rows.length <= most ? rows : rows.filter((_, at) => at < most / 2 || at % stride === 0);
}

/** @param {import("./app.js").Place} place @returns {number[]} The trials that are ticked. */
export const chosen = (place) =>
  (place.query.get("trials")?.split(",") ?? []).filter((n) => /^\d{1,9}$/.test(n)).map(Number);

/**
 * @param {import("./app.js").Place} place
 * @param {Board} board
 * @returns {{rows: Row[], box: HTMLElement}}
 */
export function withFilter(place, board) {
  const value = place.query.get("filter") ?? "";
  const { rows, problem } = filtered(board, value);
  const input = h("input", {
    type: "search",
    value,
    "aria-label": "Filter trials",
    "aria-keyshortcuts": "/",
    placeholder: "Filter, as in: step >= 9 state = completed",
    spellcheck: "false",
    oninput: (event) => place.change({ filter: event.target.value, page: null }),
  });
  const tally = `${value ? `${count(rows.length)} of ` : ""}${counted(board.rows.length, "trial")}`;
  const status = h(problem ? "span.bad" : "span", { role: "status" }, problem ?? tally);
  return { rows, box: h(".filter", status, input) };
}
