// Building and updating the page. Strings only ever become text nodes, so users' text stays text.

/** @typedef {Node | string | number | null | undefined | false | Child[]} Child */

const PROPERTIES = ["value", "checked"];

/**
 * @param {string} selector A tag, then classes: "td.number". One of SVG is "svg:path".
 * @param {Record<string, any> | Child} [attributes] `key` gives it an identity among its siblings.
 * @param {...Child} children
 * @returns {HTMLElement}
 */
export function h(selector, attributes, ...children) {
  const [tag, ...classes] = selector.split(".");
  const node = tag.startsWith("svg:")
    ? document.createElementNS("http://www.w3.org/2000/svg", tag.slice(4))
    : document.createElement(tag || "div");
  if (classes.length) node.className = classes.join(" ");
  node.own = {};
  if (attributes?.constructor !== Object) [attributes, children] = [{}, [attributes, children]];
  node.append(...children.flat(Infinity).filter((child) => child != null && child !== false));
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on") || name === "figure" || PROPERTIES.includes(name)) {
      node[name] = node.own[name] = value;
    } else if (value != null && value !== false) {
      node.setAttribute(name, value === true ? "" : value);
    }
  }
  return node;
}

/**
 * Makes `old` look like `fresh` in place, so that focus, scrolling and zoom outlast an update.
 * @param {HTMLElement} old
 * @param {HTMLElement} fresh
 */
export function patch(old, fresh) {
  const focused = document.activeElement;
  update(old, fresh);
  if (focused.isConnected && focused !== document.activeElement) {
    focused.focus({ preventScroll: true });
  }
}

/** @param {Node} old @param {Node} fresh */
function update(old, fresh) {
  if (old.nodeType === Node.TEXT_NODE) {
    if (old.data !== fresh.data) old.data = fresh.data;
    return;
  }
  if (!fresh.figure) {
    updateAttributes(old, fresh);
    updateChildren(old, [...fresh.childNodes]);
  }
  for (const name of Object.keys({ ...old.own, ...fresh.own })) {
    const isBeingTyped = name === "value" && old === document.activeElement;
    if (!isBeingTyped && old[name] !== fresh.own[name]) old[name] = fresh.own[name] ?? null;
  }
  old.own = fresh.own;
}

/** @param {Element} old @param {Element} fresh */
function updateAttributes(old, fresh) {
  for (const { name } of [...old.attributes]) {
    if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) {
    if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
}

/** @param {Node} parent @param {Node[]} children */
function updateChildren(parent, children) {
  const identity = (node) => `${node.nodeName} ${node.getAttribute?.("key") ?? ""}`;
  const spare = Map.groupBy(parent.childNodes, identity);
  const kept = children.map((child) => {
    const match = spare.get(identity(child))?.shift();
    if (match) update(match, child);
    return match ?? child;
  });
  for (const node of [...spare.values()].flat()) node.remove();
  kept.forEach((node, place) => {
    if (parent.childNodes[place] !== node) parent.insertBefore(node, parent.childNodes[place]);
  });
}
