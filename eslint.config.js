import js from "@eslint/js";
import { defineConfig, globalIgnores } from "eslint/config";
import globals from "globals";

export default defineConfig(
  // Everything else is ignored, as virtual environments and .tools hold JavaScript too.
  globalIgnores(["*", "!service/", "service/*", "!service/dashboard/"]),
  {
    files: ["service/dashboard/static/**/*.js"],
    extends: [js.configs.recommended],
    languageOptions: { globals: { ...globals.browser, Plotly: "readonly" } },
    rules: {
      eqeqeq: ["error", "always", { null: "ignore" }],
      "no-var": "error",
      "prefer-const": "error",
    },
  },
);
