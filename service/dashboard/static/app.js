// From the address to a view, which is loaded and drawn again for as long as it is open.

import { signIn, signOut, user } from "./api.js";
import { drawCharts } from "./charts.js";
import { h, patch } from "./dom.js";
import { empty, notice } from "./parts.js";
import * as cluster from "./views/cluster.js";
import * as experiment from "./views/experiment.js";
import * as experiments from "./views/experiments.js";
import * as form from "./views/form.js";
import * as signing from "./views/signing.js";
import * as trial from "./views/trial.js";

/**
 * @typedef {object} Place Where the user is. All that is worth sharing lives in the address.
 * @property {string} path
 * @property {string[]} parts What the route's pattern captured.
 * @property {URLSearchParams} query
 * @property {Record<string, any>} memory A view's own, until the user leaves it.
 * @property {(changes: Record<string, any>) => void} change Sets these in the query.
 * @property {() => Promise<void>} refresh
 */

const ROUTES = [
  [/^\/?$/, experiments],
  [/^\/new$/, form],
  [/^\/cluster$/, cluster],
  [/^\/experiments\/(\w+)(?:\/(\w+))?$/, experiment],
  [/^\/trials\/([\w-]+)$/, trial],
];
const THEME = "rungway.theme";
const RENEW_WITHIN_SECONDS = 12 * 3600;
const prefersDark = matchMedia("(prefers-color-scheme: dark)");

let current = { place: { path: null } };
let timer;
let turn = 0;

async function navigate() {
  const [, path, search] = location.hash.match(/^#?([^?]*)\??(.*)/s);
  const query = new URLSearchParams(search);
  const pass = query.get("pass");
  const [pattern, view] = ROUTES.find(([pattern]) => pattern.test(path)) ?? [];
  const isSame = path === current.place.path;
  const memory = isSame ? current.place.memory : {};
  const place = { path, query, memory, change, refresh, parts: path.match(pattern).slice(1) };
  const isFirst = current.place.path === null;
  current = { place, view, data: isSame ? current.data : undefined };
  if (pass) {
    write({ pass: null });
    // Whether the link is spent or the service is away, the view's own call will say so.
    await signIn(pass).catch(() => user() || (memory.problem = "That link has expired."));
  }
  if (!isSame) document.querySelector("dialog")?.close();
  document.body.ariaBusy = true;
  await refresh();
  if (!isSame && !isFirst && current.place === place) {
    if (!document.activeElement.closest(".tabs")) {
      document.querySelector("main").focus({ preventScroll: true });
      scrollTo(0, history.state?.scrolled ?? 0);
    }
  }
}

/** @param {Record<string, any>} changes An empty value removes its key. */
function write(changes) {
  const { path, query } = current.place;
  for (const [key, value] of Object.entries(changes)) {
    if (value) query.set(key, value);
    else query.delete(key);
  }
  history.replaceState(null, "", `#${path || "/"}${query.size ? `?${query}` : ""}`);
}

/** @param {Record<string, any>} changes */
function change(changes) {
  write(changes);
  draw();
  refresh();
}

async function refresh() {
  clearTimeout(timer);
  const [mine, began, shown] = [++turn, performance.now(), current];
  let [data, error] = [shown.data, undefined];
  try {
    if (user()?.expires_at - Date.now() / 1000 < RENEW_WITHIN_SECONDS) await signIn(user().token);
    if (user() && shown.view) data = await shown.view.load(shown.place);
  } catch (caught) {
    error = caught;
  }
  if (mine !== turn) return;
  if (error?.status === 401) signOut();
  document.body.ariaBusy = false;
  Object.assign(shown, { error, data: error?.status < 500 ? undefined : data });
  // A large experiment is asked about less often, so that watching it does not slow it.
  const wait = Math.max(1000, 5 * (performance.now() - began));
  if (user() && !document.hidden) timer = setTimeout(refresh, Math.min(wait, 30000));
  draw();
}

/** @returns {{title: string, body: import("./dom.js").Child}} */
function content() {
  const { place, view, data, error } = current;
  if (!user()) return signing.render(place);
  if (data !== undefined) return view.render(data, place);
  if (view && !error) return { title: "Loading", body: empty("Loading…") };
  const home = h("a", { href: "#/" }, "See all experiments");
  const title = !view || error.status === 404 ? "Not found" : "This cannot be shown";
  return { title, body: empty(title, error?.message ?? "There is no such page", h("br"), home) };
}

function draw() {
  const { title, body } = content();
  const isStale = current.error && current.data !== undefined;
  document.title = `${title} · Rungway`;
  const skip = () => document.querySelector("main").focus();
  patch(
    document.getElementById("app"),
    h(
      "",
      { id: "app" },
      h("button.skip", { onclick: skip }, "Skip to the content"),
      header(),
      h("main", { tabindex: -1 }, h("", { role: "alert" }, isStale && outage(current.error)), body),
    ),
  );
  // The page is painted first, as charts take longer.
  requestAnimationFrame(() => setTimeout(drawCharts));
}

/** @param {Error} error */
const outage = (error) =>
  notice(
    "warning",
    `${error.message} What follows may be out of date. If its run has ended, `,
    h("code", "rungway dashboard"),
    " prints a new link.",
  );

function header() {
  const { path } = current.place;
  const link = (to, text, isHere = path === to) =>
    h("a", { href: `#${to}`, "aria-current": isHere && "page" }, text);
  const other = document.documentElement.dataset.theme === "dark" ? "light" : "dark";
  const leave = () => (signOut(), refresh());
  return h(
    "header.top",
    h("a.brand", { href: "#/" }, h("img", { src: "assets/icon.svg", alt: "" }), "Rungway"),
    h(
      "nav",
      { "aria-label": "Main" },
      user() && [
        link("/", "Experiments", !["/cluster", "/new"].includes(path)),
        link("/cluster", "Cluster"),
        link("/new", "New"),
      ],
    ),
    user() && h("span.muted", user().name, user().read_only && " (read-only)"),
    h(
      "button.quiet",
      { key: "theme", onclick: () => (setTheme(other), draw()) },
      `Use ${other} theme`,
    ),
    user() && h("button.quiet", { onclick: leave }, "Sign out"),
  );
}

/** @param {"light" | "dark"} [wanted] Without one, the user's earlier choice or the system's. */
function setTheme(wanted) {
  if (wanted) localStorage.setItem(THEME, wanted);
  document.documentElement.dataset.theme =
    localStorage.getItem(THEME) ?? (prefersDark.matches ? "dark" : "light");
}

prefersDark.addEventListener("change", () => (setTheme(), draw()));
addEventListener("hashchange", navigate);
addEventListener("click", () => history.replaceState({ scrolled: scrollY }, ""), true);
document.addEventListener("visibilitychange", () => document.hidden || refresh());
addEventListener("keydown", (event) => {
  const filter = document.querySelector("input[type=search]");
  if (
    event.key === "/" &&
    filter &&
    !event.target.matches("input:not([type=checkbox]), textarea")
  ) {
    event.preventDefault();
    filter.focus();
  }
});
setTheme();
navigate();
