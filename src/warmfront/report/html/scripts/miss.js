// One miss, laid open.

import { blockLegend, blockList, blockStrip } from "./blocks.js";
import { pointOfChange } from "./change.js";
import { h } from "./dom.js";
import { prose } from "./parts.js";

export const fixLine = (fix) => h("span.fix", h("strong", "Fix"), h("span", prose(fix)));

export function missAnatomy(miss) {
  const rows = miss.outline.map((stretch) => ({
    ...stretch,
    fate: stretch.read ? "read" : stretch.lost ? "lost" : "fresh",
  }));
  const hasChange = miss.before != null || miss.after != null || miss.cause.endsWith("_changed");
  const changed = rows.find((row) => row.changed);
  return h(
    "div.anatomy",
    hasChange && !changed && miss.path != null && pointOfChange(miss),
    rows.length === 0
      ? h("p.muted", miss.cause === "fixed_text_last" ? "The report draws this prompt under Kinds of prompt." : "There is no request body for this miss, so its blocks cannot be shown.")
      : [
          blockStrip(rows),
          blockList(rows, { below: (row) => row === changed && pointOfChange(miss) }),
          h("div.anatomy-foot", blockLegend(rows), h("span.muted", "Block sizes are estimates.")),
        ],
  );
}
