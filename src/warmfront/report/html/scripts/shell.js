// The bar across the top of both pages.

import { h } from "./dom.js";
import { remember, remembered, update } from "./state.js";

// A warm front as weather maps draw it: a line with half discs on its leading side.
const FRONT = "M1 16h26M3.5 16a4.5 4.5 0 0 1 9 0zM15.5 16a4.5 4.5 0 0 1 9 0z";
const HALF_DISC = "M8 1.5a6.5 6.5 0 0 1 0 13z";

const { style: rootStyle } = document.documentElement;
rootStyle.colorScheme = remembered("theme") ?? "";

export function topBar(subtitle, ...middle) {
  return h(
    "header.top",
    h(
      "div.top-row",
      h(
        "span.brand",
        h("svg", { viewBox: "0 3 28 20", "aria-hidden": true }, h("path", { d: FRONT })),
        "warmfront",
        h("span.subtitle", subtitle),
      ),
      middle,
      themeButton(),
    ),
  );
}

function themeButton() {
  const dark = rootStyle.colorScheme ? rootStyle.colorScheme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  const toggle = () => {
    rootStyle.colorScheme = dark ? "light" : "dark";
    remember("theme", rootStyle.colorScheme);
    update({});
  };
  return h(
    "button.theme",
    { "aria-label": "Dark theme", title: "Light or dark", "aria-pressed": dark, onclick: toggle },
    h(
      "svg",
      { viewBox: "0 0 16 16", "aria-hidden": true },
      h("circle", { cx: 8, cy: 8, r: 6.5 }),
      h("path", { d: HALF_DISC }),
    ),
  );
}
