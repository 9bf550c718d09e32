// Small helpers for values of any kind.

/** @import { Failure } from "../types.js" */

/**
 * Return the last item of a list that is not empty.
 * @template Item
 * @param {Item[]} items
 * @returns {Item}
 */
export const last = (items) => items[items.length - 1];

/**
 * Return a value that cannot be missing, and throw if it is.
 * @template T
 * @param {T | null | undefined} value
 * @returns {T}
 */
export function required(value) {
  if (value === null || value === undefined) throw new TypeError("A required value is missing.");
  return value;
}

/**
 * Look up a user's key, which may have an inherited name such as `constructor`.
 * @template T
 * @param {Record<string, T>} mapping
 * @param {string} key
 * @returns {T | undefined}
 */
export const getOwn = (mapping, key) => (Object.hasOwn(mapping, key) ? mapping[key] : undefined);

/**
 * @param {unknown} value
 * @returns {value is number}
 */
export const isNumber = (value) => typeof value === "number";

/**
 * Return a number as it is, and read the texts that stand for those that JSON lacks.
 * @param {unknown} value
 */
export const asNumber = (value) =>
  isNumber(value) || value === "NaN" || value === "Infinity" || value === "-Infinity"
    ? Number(value)
    : undefined;

/**
 * @param {unknown} thrown
 * @returns {Failure}
 */
export const toFailure = (thrown) => (thrown instanceof Error ? thrown : new Error(String(thrown)));
