// @ts-check
// A map of each kind of prompt, what to do next, and what has changed since a baseline.
import { h } from "./dom.js";
import { whatMissed } from "./findings.js";
import { count, percent, plural, usd } from "./format.js";
import { fixLine } from "./miss.js";
import { card, facts, legend, prose, swatch, verdict } from "./parts.js";

/**
 * @typedef {{path: string, offset: number, tokens: number, changes: number, marked: boolean}} Part
 * @typedef {{model: string, requests: number, continued: boolean, parts: Part[], best: Part[],
 *   input_cost_usd: ?number, best_input_cost_usd: ?number, fix: ?string,
 *   example: {file: string, line: number}}} Layout
 * @typedef {{cause: string, path: ?string, pattern: ?string}} Finding
 * @typedef {{read_share: ?number, request_input_usd: ?number, lost_percent: number}} Figures
 */

const PART_KINDS = [
  { name: "Fixed", fill: "read" },
  { name: "Changes", fill: "uncached" },
];

/** @param {Part} part */
const partFill = (part) => PART_KINDS[part.changes > 0 ? 1 : 0].fill;

/**
 * @param {Layout[]} layouts
 * @param {number} total
 */
export function layoutsCard(layouts, total) {
  const more = total > layouts.length && h("p.muted.small-print", `The first ${count(layouts.length)} of ${count(total)}.`);
  return layouts.length > 0 && card("prompts", "Kinds of prompt", legend(PART_KINDS), h("div.stack", layouts.map(layoutMap)), more);
}

/** @param {Layout} layout */
function layoutMap(layout) {
  const { model, requests, continued, example, parts, best, fix } = layout;
  const isBest = JSON.stringify(parts) === JSON.stringify(best);
  return h(
    "div.layout.stack",
    h("div.spread", h("h3", `${plural(requests, continued ? "conversation" : "request")} to ${model}`), h("span.muted", `Such as ${example.file}:${example.line}`)),
    h(
      "div.columns",
      partList("As sent", parts, layout.input_cost_usd),
      isBest ? h("p.muted", "No other order or marker costs less.") : partList("Cheapest", best, layout.best_input_cost_usd),
    ),
    fix != null && fixLine(fix),
  );
}

/**
 * @param {string} title
 * @param {Part[]} parts
 * @param {?number} dollars
 */
function partList(title, parts, dollars) {
  return h(
    "div.parts",
    h("div.spread", h("strong", title), dollars != null && h("b.number", usd(dollars))),
    h(
      "div.strip",
      { "aria-hidden": true },
      parts.map((part) => h(`span.fill-${partFill(part)}`, { style: `flex-grow:${part.tokens}` }, part.marked && h("span.pin", "◆"))),
    ),
    h("ol", parts.map(partRow)),
  );
}

/** @param {Part} part */
function partRow(part) {
  return h(
    "li.spread",
    h("span.together", swatch(partFill(part)), h("code", part.path), part.offset > 0 && h("span.muted", `from character ${count(part.offset)}`)),
    h(
      "span.together",
      part.marked && h("span.marker", "◆ marker"),
      h("span.muted", part.changes > 0 ? `changes in ${percent(part.changes)}` : "fixed"),
      h("span.number", `${count(part.tokens)} tokens`),
    ),
  );
}

/** @param {?{change: string, command: ?string, input_cost_usd: ?number}} found */
export function recommendationNotice(found) {
  if (found == null) return null;
  return h(
    "p.notice.recommendation",
    h("strong", "Do next: "),
    prose(found.change),
    found.input_cost_usd != null && ` Input would cost about ${usd(found.input_cost_usd)}.`,
    found.command != null && [" Or run: ", h("code", found.command)],
  );
}

/** @param {?{before: Figures, after: Figures, new_findings: Finding[], gone_findings: Finding[]}} baseline */
export function baselineCard(baseline) {
  if (baseline == null) return null;
  const { before, after } = baseline;
  return card(
    "baseline",
    "Against the baseline",
    null,
    h(
      "div.stack",
      facts([
        ["Prompt tokens read", `${percent(before.read_share)} → ${percent(after.read_share)}`],
        ["Input cost of a request", `${usd(before.request_input_usd)} → ${usd(after.request_input_usd)}`],
        ["Lost", `${percent(before.lost_percent / 100)} → ${percent(after.lost_percent / 100)}`],
      ]),
      baseline.new_findings.map((finding) => h("p.together", verdict("bad", "New"), whatMissed(finding))),
      baseline.gone_findings.map((finding) => h("p.together", verdict("good", "Gone"), whatMissed(finding))),
      baseline.new_findings.length === 0 && h("p.muted", "No new findings."),
    ),
  );
}
