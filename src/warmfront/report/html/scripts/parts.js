// Small pieces that every view uses.

import { h } from "./dom.js";
import { count, extent, sum } from "./format.js";

/** The parts of a prompt's usage, in the order that they stand in the prompt. */
export const TOKEN_KINDS = [
  { name: "Read", fill: "read", field: "cache_read_input_tokens" },
  { name: "Written", fill: "written", field: "cache_creation_input_tokens" },
  { name: "Uncached", fill: "uncached", field: "input_tokens" },
];

export const promptTokens = (usage) => sum(TOKEN_KINDS.map(({ field }) => usage[field]));

export function card(id, title, aside, ...body) {
  return h(
    "section.card",
    { id, key: id, "aria-labelledby": `${id}-title` },
    h("div.card-head", h("h2", { id: `${id}-title` }, title), aside),
    body,
  );
}

export const swatch = (fill) => h(`span.swatch.fill-${fill}`, { "aria-hidden": true });

export function legend(items) {
  return h("ul.legend", items.map(({ name, fill }) => h("li", swatch(fill), name)));
}

/** Text in which `backticks` mark code. */
export function prose(text) {
  return text.split("`").map((part, index) => (index % 2 ? h("code", part) : part));
}

export function bar(part, whole, fill) {
  const style = `width:${extent(part, whole)}`;
  return h("span.bar", { "aria-hidden": true }, part > 0 && h(`span.fill-${fill}`, { style }));
}

export function usageBar(usage, whole = promptTokens(usage)) {
  const label = TOKEN_KINDS.map(({ name, field }) => `${name} ${count(usage[field])}`).join(", ");
  return h(
    "span.bar.stacked",
    { role: "img", "aria-label": label, title: label },
    TOKEN_KINDS.filter(({ field }) => usage[field] > 0).map(({ fill, field }) =>
      h(`span.fill-${fill}`, { style: `width:${extent(usage[field], whole)}` }),
    ),
  );
}

/** A word with a sign before it, so that its colour is not the only signal. */
export function verdict(tone, text) {
  const sign = { good: "✓", bad: "✕", plain: "○" }[tone];
  return h(`span.verdict.${tone}`, h("span.sign", { "aria-hidden": true }, sign), text);
}

/** `options` maps each value to its label. */
export function choice(label, options, chosen, choose) {
  return h(
    "div.choice",
    { role: "group", "aria-label": label },
    Object.entries(options).map(([value, text]) =>
      h("button", { "aria-pressed": value === chosen, onclick: () => choose(value) }, text),
    ),
  );
}

/** `pairs` are [term, value]; a false one is left out. */
export function facts(pairs) {
  return h(
    "dl.facts",
    pairs.map((pair) => pair && h("div", h("dt", pair[0]), h("dd", pair[1]))),
  );
}

/** A column is `{title, cell(row), class, sorted}`. The box scrolls by itself on a narrow screen. */
export function table(label, columns, rows, keyOf = () => null) {
  const cells = (row) => columns.map((column) => h("td", { class: column.class }, column.cell(row)));
  return h(
    "div.scroller",
    { role: "group", tabindex: 0, "aria-label": label },
    h(
      "table",
      h("thead", h("tr", columns.map((c) => h("th", { scope: "col", class: c.class, "aria-sort": c.sorted || null }, c.title)))),
      h("tbody", rows.map((row) => h("tr", { key: keyOf(row) }, cells(row)))),
    ),
  );
}

/** A button that keeps the focus when it stops applying, which a disabled one would drop. */
export function button(text, action, enabled = true) {
  return h("button.button", { "aria-disabled": !enabled, onclick: enabled ? action : null }, text);
}

export function pager(label, position, length, go) {
  return h(
    "span.together.pager",
    h("span.muted", { "aria-live": "polite" }, label),
    button("Previous", () => go(position - 1), position > 0),
    button("Next", () => go(position + 1), position < length - 1),
  );
}
