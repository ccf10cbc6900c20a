// A prompt from first block to last: what was read, its markers, their lookback, and the change.

import { h } from "./dom.js";
import { count, largest } from "./format.js";
import { bar, swatch } from "./parts.js";
import { lifetime, spelled } from "./words.js";

const FATES = { read: "Read", lost: "Lost", written: "Written", uncached: "Uncached", fresh: "New" };

/**
 * A row is a block or a run of them: `{path, role, kind, blocks, tokens, marker_ttl_s,
 * in_lookback, changed, fate}`. `marker(row, i)` fills its marker cell, `below(row, i)` follows it.
 */
export function blockList(rows, { marker = markerChip, below = () => null } = {}) {
  const most = largest(rows.map((row) => row.tokens));
  return h(
    "ol.blocks",
    { "aria-label": "The prompt's blocks, in order" },
    rows.map((row, index) => {
      const edges = [
        row.in_lookback && "in-lookback",
        !rows[index - 1]?.in_lookback && "window-start",
        !rows[index + 1]?.in_lookback && "window-end",
        row.changed && "changed",
      ];
      return h(
        "li",
        { class: edges.filter(Boolean).join(" ") },
        h(
          "div.block",
          h("span.block-name", h("code", row.path), " ", h("span.muted", blockNote(row))),
          bar(row.tokens, most, row.fate),
          h("span.number", count(row.tokens), h("span.unseen", " tokens")),
          h(`span.fate.${row.fate}`, FATES[row.fate]),
          h("span.marker-cell", marker(row, index)),
          row.in_lookback && h("span.unseen", "in a marker's lookback window"),
        ),
        below(row, index),
      );
    }),
  );
}

/** The same rows as one strip, to scale. */
export function blockStrip(rows) {
  return h(
    "div.strip",
    { "aria-hidden": true },
    rows.map((row) =>
      h(
        `span.fill-${row.fate}`,
        { style: `flex-grow:${row.tokens}`, title: `${row.path}: ${count(row.tokens)} tokens` },
        row.marker_ttl_s != null && h("span.pin", "◆"),
      ),
    ),
  );
}

export function blockLegend(rows) {
  const fates = Object.keys(FATES).filter((fate) => rows.some((row) => row.fate === fate));
  return h(
    "ul.legend",
    fates.map((fate) => h("li", swatch(fate), FATES[fate])),
    rows.some((row) => row.marker_ttl_s != null) && h("li", h("span.marker-sign", "◆"), "Marker"),
    rows.some((row) => row.in_lookback) && h("li", h("span.window-sign"), "Lookback window"),
  );
}

function markerChip(row) {
  if (row.marker_ttl_s == null) return null;
  return h("span.marker", "◆ ", lifetime(row.marker_ttl_s), h("span.unseen", " marker"));
}

function blockNote(row) {
  if (row.preview != null) return row.preview;
  if (row.blocks > 1) return `and ${count(row.blocks - 1)} more`;
  return ["tools", "system"].includes(row.role) ? "" : `${row.role} ${spelled(row.kind)}`;
}
