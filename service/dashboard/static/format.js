// Values as people read them.

/** @param {any} value @param {number} [digits] @returns {string} */
export function show(value, digits = 5) {
  if (value === undefined) return "–";
  if (typeof value !== "number") return typeof value === "string" ? value : JSON.stringify(value);
  if (Number.isSafeInteger(value) && Math.abs(value) < 1e9) return String(value);
  const short = Number(value.toPrecision(digits));
  const size = Math.abs(short);
  return size && (size < 1e-3 || size >= 1e6) ? short.toExponential() : String(short);
}

/** @param {number} number @returns {string} */
export const count = (number) => number.toLocaleString("en");

/** @param {number} number @param {string} noun @returns {string} */
export const counted = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;

/** @param {number} seconds @returns {string} */
export function duration(seconds) {
  if (seconds < 9.95) return `${seconds.toFixed(seconds < 0.995 ? 2 : 1)} s`;
  const whole = Math.round(seconds);
  if (whole < 60) return `${whole} s`;
  if (whole < 3600) return `${Math.floor(whole / 60)} min ${whole % 60} s`;
  const minutes = Math.round(whole / 60);
  return `${Math.floor(minutes / 60)} h ${minutes % 60} min`;
}

/** @param {number} seconds Unix time. @returns {string} */
export const date = (seconds) =>
  new Date(seconds * 1000).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "short" });

/** @param {number} seconds The longest to show. @returns {[number, string]} */
export const timeUnit = (seconds) =>
  seconds > 7200 ? [3600, "hours"] : seconds > 180 ? [60, "minutes"] : [1, "seconds"];

/**
 * A user's key, which may be named like `constructor`.
 * @param {object} mapping
 * @param {string} key
 */
export const own = (mapping, key) => (Object.hasOwn(mapping, key) ? mapping[key] : undefined);

/**
 * As a terminal would leave it: no colours, and only the last of a redrawn line.
 * @param {string} text
 */
export const asOnScreen = (text) =>
  text
    .replace(/\x1b\[[0-9;?]*[A-Za-z]/g, "")
    .split(/\r*\n/)
    .map((line) => line.split("\r").findLast(Boolean) ?? "")
    .join("\n");

/** @param {Record<string, number>} usage @param {boolean} [withPeak] @returns {string} */
export const used = ({ cpu_seconds, gpu_seconds, energy, peak_memory }, withPeak) =>
  [
    cpu_seconds > 0 && `${duration(cpu_seconds)} of CPU`,
    gpu_seconds > 0 && `${duration(gpu_seconds)} of GPU`,
    energy > 0 && `${show(energy / 3600, 3)} Wh`,
    withPeak && peak_memory > 0 && `${count(Math.round(peak_memory / 2 ** 20))} MiB`,
  ]
    .filter(Boolean)
    .join(", ");
