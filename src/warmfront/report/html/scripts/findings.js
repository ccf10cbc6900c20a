// Misses grouped by cause and place, dearest first. Each opens to the misses behind it.

import { h } from "./dom.js";
import { compact, count, duration, largest, moment, plural, sum, usd } from "./format.js";
import { fixLine, missAnatomy } from "./miss.js";
import { bar, button, card, facts, pager, verdict } from "./parts.js";
import { state, update } from "./state.js";
import { causeTitle, spelled } from "./words.js";

const FINDINGS_A_PAGE = 8;

/**
 * `source.misses(finding)` lists an open finding's misses, or is null while they load.
 * `source.open(id)` opens one, or none for null, and `source.extra(miss)` adds to its view.
 */
export function findingsCard(findings, source, id = "findings", title = "Findings") {
  const shown = state.findingsShown ?? FINDINGS_A_PAGE;
  const loss = lossMeasure(findings);
  // An open finding stays in view when others overtake it.
  const isShown = (finding, rank) => rank < shown || finding.id === state.openFinding;
  return card(
    id,
    title,
    findings.length > 1 && h("span.muted", "Most expensive first"),
    findings.length === 0 && h("p.nothing", verdict("good", "Every reusable prefix was read from the cache.")),
    h("ol.findings", findings.map((f, rank) => isShown(f, rank) && findingRow(f, rank, loss, source))),
    findings.length > shown &&
      button(`Show more (${count(findings.length - shown)} left)`, () => update({ findingsShown: shown * 4 })),
  );
}

export function causesCard(causes) {
  const most = largest(causes.map((cause) => cause.lost_tokens));
  const row = ({ cause, lost_tokens: tokens }) =>
    h(
      "li",
      { key: cause },
      h("div.cause", causeTitle(cause), h("b.number", compact(tokens))),
      bar(tokens, most, "lost"),
    );
  return (
    causes.length > 0 &&
    card("causes", "Lost tokens by cause", null, h("ul.causes", causes.toSorted((a, b) => b.lost_tokens - a.lost_tokens).map(row)))
  );
}

/** Dollars where any finding has a price, and tokens otherwise. */
function lossMeasure(findings) {
  const field = findings.some((finding) => finding.lost_usd > 0) ? "lost_usd" : "lost_tokens";
  return { field, total: sum(findings.map((finding) => finding[field])) };
}

function findingRow(finding, rank, loss, source) {
  const open = state.openFinding === finding.id;
  const toggle = () => source.open(open ? null : finding.id);
  const tokens = `${compact(finding.lost_tokens)} tokens`;
  const priced = finding.lost_usd != null;
  return h(
    "li",
    { key: finding.id, class: open ? "open" : null },
    h(
      "button.finding",
      { "aria-expanded": open, onclick: toggle },
      h("span.rank", rank + 1),
      h("span.finding-what", whatMissed(finding), fixLine(finding.fix)),
      h(
        "span.finding-loss",
        h("span.spread", h("b", priced ? usd(finding.lost_usd) : tokens), h("span.muted", plural(finding.requests, "miss", "misses"))),
        bar(finding[loss.field], loss.total, "lost"),
        h("span.muted", priced ? tokens : finding.lost_seconds ? `About ${duration(finding.lost_seconds)} of prefill` : "Unpriced"),
      ),
      h("span.chevron"),
    ),
    open && h("div.finding-body", missBrowser(finding, source)),
  );
}

export function whatMissed({ cause, path, pattern }) {
  return h(
    "span.together.what",
    h("strong", causeTitle(cause)),
    path != null && h("code.muted", path),
    pattern != null && h("span.tag", spelled(pattern)),
  );
}

function missBrowser(finding, source) {
  const misses = source.misses(finding);
  if (misses == null) return h("p.muted", "Loading…");
  if (misses.length === 0) return h("p.muted", "These misses have left the chosen period.");
  const position = Math.min(state.missPosition ?? 0, misses.length - 1);
  const miss = misses[position];
  const label = `Miss ${count(position + 1)} of ${misses.length < finding.requests ? "the latest " : ""}${count(misses.length)}`;
  return [
    h(
      "div.spread",
      facts([
        miss.time_s != null && ["Time", moment(miss.time_s)],
        Boolean(miss.file) && ["In the log", `${miss.file}:${miss.line}`],
        ["Model", miss.model],
        ["Lost", lostText(miss)],
      ]),
      misses.length > 1 && pager(label, position, misses.length, (to) => update({ missPosition: to })),
    ),
    missAnatomy(miss),
    source.extra(miss),
  ];
}

export function lostText({ lost_tokens: tokens, lost_usd: dollars }) {
  return `${count(tokens)} tokens${dollars == null ? "" : `, ${usd(dollars)}`}`;
}
