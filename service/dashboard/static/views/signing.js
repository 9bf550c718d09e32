// Signing in with a token, for those who have no link.

import { signIn } from "../api.js";
import { h } from "../dom.js";
import { notice } from "../parts.js";

/** @param {import("../app.js").Place} place */
export function render(place) {
  const onsubmit = async (event) => {
    event.preventDefault();
    const token = new FormData(event.target).get("token").trim();
    place.memory.problem = null;
    await signIn(token.replace(/[^ -~]/g, "?")).catch((error) => {
      place.memory.problem =
        error.status === 401 ? "This service has no such token." : error.message;
    });
    place.refresh();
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
    h("", { role: "alert" }, place.memory.problem && notice("error", place.memory.problem)),
    h("button.primary", "Sign in"),
  );
  return { title: "Sign in", body };
}
