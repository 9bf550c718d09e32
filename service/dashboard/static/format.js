// Formatting of numbers, times and output for display.

/** @import { Usage } from "../types.js" */

/** The `max_steps` of trials that have no fixed length. */
export const OPEN_ENDED = 1e9;

/**
 * Format any value. A number is rounded to `digits` significant digits.
 * @param {unknown} value
 * @param {number} [digits]
 * @returns {string}
 */
export function formatValue(value, digits = 5) {
  if (value === undefined) return "–";
  if (typeof value !== "number") return typeof value === "string" ? value : JSON.stringify(value);
  if (Number.isSafeInteger(value)) return String(value);
  const short = Number(value.toPrecision(digits));
  const size = Math.abs(short);
  return size && (size < 1e-3 || size >= 1e6) ? short.toExponential() : String(short);
}

/**
 * Shorten texts so that they still differ: first by what all share, and then in the middle.
 * @param {string[]} texts
 * @param {number} maxLength
 */
export function abbreviate(texts, maxLength) {
  const long = [...new Set(texts.filter((text) => text.length > maxLength))];
  let shared = 0;
  while (long.length > 1 && long.every((text) => text[shared] === long[0][shared])) shared++;
  const [start, half] = [Math.max(shared - 4, 0), Math.floor(maxLength / 2)];
  return texts.map((text) => {
    if (text.length <= maxLength) return text;
    const rest = start ? `…${text.slice(start)}` : text;
    return rest.length > maxLength ? `${rest.slice(0, half)}…${rest.slice(1 - half)}` : rest;
  });
}

/** @param {number} bytes */
export function formatBytes(bytes) {
  const power = Math.min(Math.floor(Math.log2(bytes || 1) / 10), 3);
  return `${formatValue(bytes / 1024 ** power, 3)} ${["B", "KiB", "MiB", "GiB"][power]}`;
}

/** @param {number} number */
export const formatCount = (number) => number.toLocaleString("en");

/**
 * @param {number} number
 * @param {string} noun
 */
export const pluralize = (number, noun) =>
  `${formatCount(number)} ${noun}${number === 1 ? "" : "s"}`;

/** @param {number} seconds */
export function formatDuration(seconds) {
  if (seconds < 9.95) return `${seconds.toFixed(seconds < 0.995 ? 2 : 1)} s`;
  const whole = Math.round(seconds);
  if (whole < 60) return `${whole} s`;
  if (whole < 3600) return `${Math.floor(whole / 60)} min ${whole % 60} s`;
  const minutes = Math.round(whole / 60);
  return `${Math.floor(minutes / 60)} h ${minutes % 60} min`;
}

/**
 * Format a Unix time in the user's locale.
 * @param {number} seconds
 */
export const formatDate = (seconds) =>
  new Date(seconds * 1000).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "short" });

/**
 * Choose the unit for a time axis of this length.
 * @param {number} seconds
 * @returns {[seconds: number, name: string]}
 */
export const timeUnit = (seconds) =>
  seconds > 7200 ? [3600, "hours"] : seconds > 180 ? [60, "minutes"] : [1, "seconds"];

/**
 * Remove colour codes, and keep only the last version of a line that was redrawn.
 * @param {string} text
 */
export const cleanOutput = (text) =>
  text
    // eslint-disable-next-line no-control-regex -- An escape sequence starts with this character.
    .replace(/\x1b\[[0-9;?]*[A-Za-z]/g, "")
    .split(/\r*\n/)
    .map((line) => line.split("\r").findLast(Boolean) ?? "")
    .join("\n");

/**
 * @param {Usage} usage
 * @param {boolean} [withPeak]
 */
export const formatUsage = (
  { cpu_seconds = 0, gpu_seconds = 0, energy = 0, peak_memory = 0 },
  withPeak,
) =>
  [
    cpu_seconds > 0 && `${formatDuration(cpu_seconds)} of CPU`,
    gpu_seconds > 0 && `${formatDuration(gpu_seconds)} of GPU`,
    energy > 0 && `${formatValue(energy / 3600, 3)} Wh`,
    withPeak && peak_memory > 0 && `${formatCount(Math.round(peak_memory / 2 ** 20))} MiB`,
  ]
    .filter(Boolean)
    .join(", ");
