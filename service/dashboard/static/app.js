// The router. It picks the view for the address, and reloads and redraws it while it is open.

import { forgetUser, signIn, signOut, user } from "./api.js";
import { drawCharts } from "./charts.js";
import { h, patch } from "./dom.js";
import { empty, notice } from "./parts.js";
import { required, toFailure } from "./values.js";
import * as cluster from "./views/cluster.js";
import * as experiment from "./views/experiment.js";
import * as experiments from "./views/experiments.js";
import * as form from "./views/form.js";
import * as compared from "./views/experiments-compared.js";
import * as signInView from "./views/sign-in.js";
import * as trial from "./views/trial.js";

/** @import { Content, Failure, QueryChanges, Route, View } from "../types.js" */

/** @type {[RegExp, View][]} */
const ROUTES = [
  [/^\/?$/, experiments],
  [/^\/new$/, form],
  [/^\/cluster$/, cluster],
  [/^\/compare$/, compared],
  [/^\/experiments\/(\w+)(?:\/(\w+))?$/, experiment],
  [/^\/trials\/([\w-]+)$/, trial],
];
const THEME_KEY = "rungway.theme";
const RENEW_WITHIN_SECONDS = 12 * 3600;
const prefersDark = matchMedia("(prefers-color-scheme: dark)");

/** @type {{route: Route, view?: View, data?: unknown, error?: Failure}} Set by `navigate`. */
let current;
/** @type {number | undefined} */
let timer;
let latestRefresh = 0;
/** @type {string | null} A link's pass, until the service has accepted or refused it. */
let linkPass = null;
let shownFor = user()?.name;

async function navigate() {
  const [, path, search] = required(location.hash.match(/^#?([^?]*)\??(.*)/s));
  const query = new URLSearchParams(search);
  const pass = query.get("pass");
  const [pattern, view] = ROUTES.find(([pattern]) => pattern.test(path)) ?? [];
  const isFirst = current === undefined;
  const isSame = !isFirst && path === current.route.path;
  const viewState = isSame ? current.route.viewState : {};
  const captures = pattern?.exec(path)?.slice(1) ?? [];
  const route = { path, query, viewState, setQuery, refresh, captures };
  current = { route, view, data: isSame ? current.data : undefined };
  if (pass) {
    writeQuery({ pass: null });
    linkPass = pass;
  }
  if (!isSame) document.querySelector("dialog")?.close();
  document.body.ariaBusy = "true";
  await refresh();
  if (!isSame && !isFirst && current.route === route) {
    if (!document.activeElement?.closest(".tabs")) {
      document.querySelector("main")?.focus({ preventScroll: true });
      scrollTo(0, history.state?.scrolled ?? 0);
    }
  }
}

/**
 * Change the address without adding to the history. An empty value removes its key.
 * @param {QueryChanges} changes
 */
function writeQuery(changes) {
  const { path, query } = current.route;
  for (const [key, value] of Object.entries(changes)) {
    if (value) query.set(key, String(value));
    else query.delete(key);
  }
  history.replaceState(null, "", `#${path || "/"}${query.size ? `?${query}` : ""}`);
}

/** @param {QueryChanges} changes */
function setQuery(changes) {
  writeQuery(changes);
  draw();
  refresh();
}

async function refresh() {
  clearTimeout(timer);
  const [thisRefresh, began, shown] = [++latestRefresh, performance.now(), current];
  /** @type {unknown} */
  let data;
  /** @type {Failure | undefined} */
  let error;
  try {
    await useLink(shown.route);
    const pass = user();
    if (pass && pass.expires_at - Date.now() / 1000 < RENEW_WITHIN_SECONDS)
      await signIn(pass.token);
    followUser();
    if (user() && shown.view) data = await shown.view.load(shown.route);
  } catch (caught) {
    error = toFailure(caught);
  }
  if (thisRefresh !== latestRefresh) return;
  if (error?.status === 401) {
    signOut();
    followUser();
    shown.route.viewState.problem = "Your token was revoked, or its pass has expired.";
  }
  document.body.ariaBusy = "false";
  const isClientError = error?.status !== undefined && error.status < 500;
  Object.assign(shown, { error, data: isClientError ? undefined : (data ?? shown.data) });
  // A view that is slow to load is polled less often, so that it does not slow the service.
  const wait = Math.max(1000, 5 * (performance.now() - began));
  if ((user() || linkPass) && !document.hidden) timer = setTimeout(refresh, Math.min(wait, 30000));
  draw();
}

/**
 * Sign in with the link's pass. If the service is away, this throws, and the pass is kept.
 * @param {Route} route
 */
async function useLink({ viewState }) {
  if (!linkPass) return;
  try {
    await signIn(linkPass);
  } catch (error) {
    if (toFailure(error).status !== 401) throw error;
    if (!user()) viewState.problem = "That link has expired.";
  }
  linkPass = null;
}

/** Once the user has changed, drop the page's data, drafts and dialogs. */
function followUser() {
  if (user()?.name === shownFor) return;
  shownFor = user()?.name;
  forgetUser();
  document.querySelector("dialog")?.close();
  Object.assign(current, { data: undefined }).route.viewState = {};
}

/** @returns {Content} */
function content() {
  const { route, view, data, error } = current;
  if (!user() && !linkPass) return signInView.render(route);
  if (view && data !== undefined) return view.render(data, route);
  if (view && !error) return { title: "Loading", body: empty("Loading…") };
  const home = h("a", { href: "#/" }, "See all experiments");
  const title = !view || error?.status === 404 ? "Not found" : "This cannot be shown";
  return { title, body: empty(title, error?.message ?? "There is no such page", h("br"), home) };
}

function draw() {
  const { title, body } = content();
  const warning = current.error && current.data !== undefined && outage(current.error);
  document.title = `${title} · Rungway`;
  const skip = () => document.querySelector("main")?.focus();
  patch(
    required(document.getElementById("app")),
    h(
      "",
      { id: "app" },
      h("button.skip", { onclick: skip }, "Skip to the content"),
      header(),
      h("main", { tabindex: -1 }, h("", { role: "alert" }, warning), body),
    ),
  );
  // The page is painted first, as charts take longer.
  requestAnimationFrame(() => setTimeout(drawCharts));
}

/** @param {Error} error */
const outage = (error) =>
  notice(
    "warning",
    `${error.message} This page may be out of date. `,
    "If the run has ended, `rungway dashboard` prints a new link.",
  );

function header() {
  const { path } = current.route;
  /**
   * @param {string} to
   * @param {string} text
   * @param {boolean} [isHere]
   */
  const link = (to, text, isHere = path === to) =>
    h("a", { href: `#${to}`, "aria-current": isHere && "page" }, text);
  const other = document.documentElement.dataset.theme === "dark" ? "light" : "dark";
  const pass = user();
  const leave = () => (signOut(), refresh());
  return h(
    "header.top",
    h("a.brand", { href: "#/" }, h("img", { src: "assets/icon.svg", alt: "" }), "Rungway"),
    h(
      "nav",
      { "aria-label": "Main" },
      pass && [
        link("/", "Experiments", !["/cluster", "/new"].includes(path)),
        link("/cluster", "Cluster"),
        link("/new", "New"),
      ],
    ),
    pass && h("span.muted", pass.name, pass.read_only && " (read-only)"),
    h(
      "button.quiet",
      { key: "theme", onclick: () => (setTheme(other), draw()) },
      `Use ${other} theme`,
    ),
    pass && h("button.quiet", { onclick: leave }, "Sign out"),
  );
}

/**
 * Apply the wanted theme, or else the user's earlier choice, or else the system's.
 * @param {"light" | "dark"} [wanted]
 */
function setTheme(wanted) {
  if (wanted) localStorage.setItem(THEME_KEY, wanted);
  document.documentElement.dataset.theme =
    localStorage.getItem(THEME_KEY) ?? (prefersDark.matches ? "dark" : "light");
}

prefersDark.addEventListener("change", () => (setTheme(), draw()));
addEventListener("hashchange", navigate);
addEventListener("click", () => history.replaceState({ scrolled: scrollY }, ""), true);
document.addEventListener("visibilitychange", () => document.hidden || refresh());
addEventListener("keydown", (event) => {
  const filter = document.querySelector("input[type=search]");
  if (
    event.key === "/" &&
    filter instanceof HTMLElement &&
    !(
      event.target instanceof Element &&
      event.target.matches("input:not([type=checkbox]), textarea")
    )
  ) {
    event.preventDefault();
    filter.focus();
  }
});
setTheme();
navigate();
