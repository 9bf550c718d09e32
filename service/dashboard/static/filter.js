// The filter's language: terms such as `lr < 1e-3` that must all hold, and `or` between groups.

import { formatValue } from "./format.js";
import { asNumber, last } from "./values.js";

/** @import { Column, Comparison, Row, TrialTable } from "../types.js" */

const QUOTED = `"[^"]*"|'[^']*'`;
const TERM = new RegExp(
  `(${QUOTED}|[^\\s,<>=!]+)\\s*([<>=!]+)\\s*(${QUOTED}|\\[[^\\]]*\\]|[^\\s,]*)|${QUOTED}|[^\\s,]+`,
  "g",
);
/** @type {Record<string, (value: number, bound: number) => boolean>} */
const ORDERINGS = {
  "<": (value, bound) => value < bound,
  "<=": (value, bound) => value <= bound,
  ">": (value, bound) => value > bound,
  ">=": (value, bound) => value >= bound,
};
const PYTHON_WORDS = new Map(Object.entries({ True: "true", False: "false", None: "null" }));
const HELP = "Use =, !=, <, <=, > and >=, and join terms with spaces or with or.";

class FilterError extends Error {}

/**
 * Split the text into its groups of terms.
 * @param {string} text
 */
function groupsOf(text) {
  /** @type {RegExpExecArray[][]} */
  const groups = [[]];
  for (const term of text.matchAll(TERM)) {
    if (/^(or|\|\|?)$/i.test(term[0])) groups.push([]);
    else if (!/^(and|&&?)$/i.test(term[0])) last(groups).push(term);
  }
  return groups.filter((group) => group.length);
}

/**
 * Keep the rows that pass the filter. One that is not understood keeps none, and says why.
 * @param {TrialTable} trialTable
 * @param {string} text
 * @returns {{rows: Row[], problem?: string}}
 */
export function filtered(trialTable, text) {
  try {
    if (/\d,\d/.test(text.replace(new RegExp(`${QUOTED}|\\[.*?\\]`, "g"), "")))
      throw new FilterError("Write a number without commas, and several values with or.");
    const groups = groupsOf(text).map((group) => group.map((term) => testOf(trialTable, term)));
    /** @param {Row} row */
    const passes = (row) => groups.some((tests) => tests.every((test) => test(row)));
    return { rows: groups.length ? trialTable.rows.filter(passes) : trialTable.rows };
  } catch (error) {
    if (error instanceof FilterError) return { rows: [], problem: error.message };
    throw error;
  }
}

/**
 * @param {TrialTable} trialTable
 * @param {RegExpExecArray} term
 * @returns {(row: Row) => boolean}
 */
function testOf({ rows, columns }, [whole, subject, operator, given]) {
  if (!operator) return wordTest(columns, whole);
  const column = findColumn(columns, unquoted(subject));
  if (!column) throw new FilterError(`There is no column named ${unquoted(subject)}.`);
  if (!given) return () => true; // It is still being typed.
  const wanted = unquoted(given);
  const number = wanted.trim() ? Number(wanted.replace("#", "").replace(/inf$/i, "Infinity")) : NaN;
  if (Object.hasOwn(ORDERINGS, operator)) {
    if (Number.isNaN(number)) throw new FilterError(`${given} is not a number.`);
    return (row) => ORDERINGS[operator](asNumber(column.of(row)) ?? NaN, number);
  }
  if (!["=", "==", "!="].includes(operator)) throw new FilterError(HELP);
  const spellings = [wanted, PYTHON_WORDS.get(given), given.replace(/\s/g, "")];
  /** @param {Row} row */
  const isEqual = (row) => {
    const value = column.of(row);
    const texts = [formatValue(value), formatValue(value, 17)];
    return asNumber(value) === number || texts.some((text) => spellings.includes(text));
  };
  // A mistyped value would silently keep every row, or none.
  if (Number.isNaN(number) && rows.length && !rows.some(isEqual))
    throw new FilterError(`No trial has ${column.name} = ${given}.`);
  return (row) => isEqual(row) === (operator !== "!=");
}

/**
 * Return the test for a bare word, which may match any cell.
 * @param {Column[]} columns
 * @param {string} word
 * @returns {(row: Row) => boolean}
 */
function wordTest(columns, word) {
  if (/^#\d+$/.test(word)) return (row) => `#${row.number}` === word;
  if (word === unquoted(word) && /^(not|in|is)$|^[<>=!("']|\)$/i.test(word))
    throw new FilterError(HELP);
  const sought = unquoted(word).toLowerCase();
  return (row) => columns.some(({ of }) => formatValue(of(row)).toLowerCase().includes(sought));
}

/** @param {string} text */
const unquoted = (text) => text.replace(/^(["'])(.*)\1$/, "$2");

/**
 * @param {Column[]} columns
 * @param {string} name
 */
const findColumn = (columns, name) =>
  columns.find((column) => column.key === name) ?? columns.find((column) => column.name === name);

/**
 * Return the filter with these comparisons in place of the column's earlier ones.
 * @param {TrialTable} trialTable
 * @param {string} text
 * @param {Column} column
 * @param {Comparison[]} comparisons
 */
export function replaceTerms({ columns }, text, column, comparisons) {
  /** @param {string} text */
  const quoted = (text) =>
    !/[\s,<>=!"']/.test(text) ? text : text.includes('"') ? `'${text}'` : `"${text}"`;
  const name = findColumn(columns, column.name) === column ? column.name : column.key;
  const terms = comparisons.map(([sign, value]) => `${quoted(name)}${sign}${quoted(value)}`);
  /** @param {RegExpExecArray} term */
  const isOther = ([, subject]) => !subject || findColumn(columns, unquoted(subject)) !== column;
  const kept = groupsOf(text).map((group) => group.filter(isOther).map(([whole]) => whole));
  const groups = (kept.length ? kept : [[]]).map((others) => [...others, ...terms].join(" "));
  return [...new Set(groups)].join(" or ");
}
