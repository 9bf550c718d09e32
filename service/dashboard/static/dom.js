// Building and updating the page. Strings only ever become text nodes, so users' text stays text.

/** @import { Attributes, Child } from "../types.js" */

const PROPERTIES = ["value", "checked"];
/** @type {WeakMap<Node, Record<string, unknown>>} The properties that `h` set on each node. */
const assigned = new WeakMap();

/**
 * Create an element. The selector is a tag and classes, as in "td.number" or "svg:path". The
 * attribute `key` identifies the element among its siblings when the page is patched.
 * @param {string} selector
 * @param {Attributes | Child} [attributes]
 * @param {...Child} children
 * @returns {HTMLElement | SVGElement}
 */
export function h(selector, attributes, ...children) {
  const [tag, ...classes] = selector.split(".");
  const node = tag.startsWith("svg:")
    ? document.createElementNS("http://www.w3.org/2000/svg", tag.slice(4))
    : document.createElement(tag || "div");
  if (classes.length) node.setAttribute("class", classes.join(" "));
  if (!isAttributes(attributes)) [attributes, children] = [{}, [attributes, children]];
  append(node, children);
  /** @type {Record<string, unknown>} */
  const properties = {};
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on") || name === "figure" || PROPERTIES.includes(name)) {
      properties[name] = value;
    } else if (value != null && value !== false) {
      node.setAttribute(name, value === true ? "" : String(value));
    }
  }
  assigned.set(node, properties);
  return Object.assign(node, properties);
}

/**
 * @param {Attributes | Child} value
 * @returns {value is Attributes}
 */
const isAttributes = (value) => value?.constructor === Object;

/**
 * @param {Element} parent
 * @param {Child} child
 */
function append(parent, child) {
  if (Array.isArray(child)) child.forEach((each) => append(parent, each));
  else if (child instanceof Node) parent.append(child);
  else if (child != null && child !== false) parent.append(String(child));
}

/**
 * Change `old` in place to match `fresh`, so that focus, scrolling and zoom survive an update.
 * @param {Element} old
 * @param {Element} fresh
 */
export function patch(old, fresh) {
  const focused = document.activeElement;
  update(old, fresh);
  const canFocus = focused instanceof HTMLElement || focused instanceof SVGElement;
  if (canFocus && focused.isConnected && focused !== document.activeElement) {
    focused.focus({ preventScroll: true });
  }
}

/**
 * @param {Node} old
 * @param {Node} fresh
 */
function update(old, fresh) {
  if (!(old instanceof Element && fresh instanceof Element)) {
    if (old.nodeValue !== fresh.nodeValue) old.nodeValue = fresh.nodeValue;
    return;
  }
  const properties = assigned.get(fresh) ?? {};
  // Plotly owns a chart's attributes and children.
  if (!properties.figure) {
    updateAttributes(old, fresh);
    updateChildren(old, [...fresh.childNodes]);
  }
  for (const name of Object.keys({ ...assigned.get(old), ...properties })) {
    const isBeingTyped = name === "value" && old === document.activeElement;
    if (!isBeingTyped && Reflect.get(old, name) !== properties[name]) {
      Reflect.set(old, name, properties[name] ?? null);
    }
  }
  assigned.set(old, properties);
}

/**
 * @param {Element} old
 * @param {Element} fresh
 */
function updateAttributes(old, fresh) {
  for (const { name } of [...old.attributes]) {
    if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
}

/**
 * Reuse the old children that have a new child's tag and key, and remove the rest.
 * @param {Element} parent
 * @param {ChildNode[]} children
 */
function updateChildren(parent, children) {
  /** @param {Node} node */
  const identity = (node) =>
    `${node.nodeName} ${node instanceof Element ? (node.getAttribute("key") ?? "") : ""}`;
  const spare = Map.groupBy(parent.childNodes, identity);
  const kept = children.map((child) => {
    const match = spare.get(identity(child))?.shift();
    if (match) update(match, child);
    return match ?? child;
  });
  for (const node of [...spare.values()].flat()) node.remove();
  kept.forEach((node, at) => {
    if (parent.childNodes[at] !== node) parent.insertBefore(node, parent.childNodes[at]);
  });
}
