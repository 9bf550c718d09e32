// The sign-in form, for users who have a token but no link.

import { signIn } from "../api.js";
import { h } from "../dom.js";
import { notice } from "../parts.js";
import { toFailure } from "../values.js";

/** @import { FormEvent, Route } from "../../types.js" */

/** @param {Route} route */
export function render(route) {
  /** @param {FormEvent} event */
  const onsubmit = async (event) => {
    event.preventDefault();
    const token = String(new FormData(event.target).get("token")).trim();
    route.viewState.problem = null;
    await signIn(token.replace(/[^ -~]/g, "?")).catch((thrown) => {
      const error = toFailure(thrown);
      route.viewState.problem =
        error.status === 401 ? "This service has no such token." : error.message;
    });
    route.refresh();
  };
  const body = h(
    "form.card.narrow",
    { onsubmit },
    h("h1", "Sign in"),
    h(
      "p.muted",
      "Open the link that ",
      h("code", "rungway dashboard"),
      " prints, or paste a token.",
    ),
    h(
      "label",
      "Token",
      h("input", {
        type: "password",
        name: "token",
        required: true,
        autocomplete: "current-password",
        autofocus: true,
      }),
    ),
    h("", { role: "alert" }, route.viewState.problem && notice("error", route.viewState.problem)),
    h("button.primary", "Sign in"),
  );
  return { title: "Sign in", body };
}
