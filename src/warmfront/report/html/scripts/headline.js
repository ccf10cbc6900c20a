// The sentence and the figures at the top of a page. `totals` has the names of `report --json`.

import { h } from "./dom.js";
import { compact, count, duration, extent, percent, plural, times, usd } from "./format.js";
import { bar, promptTokens, usageBar, verdict } from "./parts.js";

export const isPriced = (totals) => totals.cost_usd != null;

export const readShare = (usage) => (promptTokens(usage) > 0 ? usage.cache_read_input_tokens / promptTokens(usage) : null);

export const isClear = (totals) => totals.misses === 0 && !totals.unjudged;

export function headline(totals) {
  if (totals.misses === 0 && totals.unjudged) return h("h1", "The log holds too little to rule out misses");
  if (totals.misses === 0) return h("h1", `No cache misses in ${plural(totals.requests, "request")}`);
  const loss = totals.lost_usd > 0 ? usd(totals.lost_usd) : `${compact(totals.lost_tokens)} tokens`;
  return h("h1", h("em", loss), ` lost to ${plural(totals.misses, "cache miss", "cache misses")}`);
}

export function tiles(totals) {
  return h(
    "section.tiles",
    { "aria-label": "Totals" },
    isPriced(totals) ? costTile(totals) : tokensTile(totals),
    lostTile(totals),
    readShareTile(totals),
    amortisationTile(totals),
    (totals.hit_first_token_s ?? totals.miss_first_token_s) != null && firstTokenTile(totals),
  );
}

function tile(title, hint, figure, gauge, note) {
  return h("div.card.tile", h("h2", { title: hint }, title), h("p.figure", figure), gauge, h("p.muted", note));
}

function costTile({ cost_usd: cost, uncached_cost_usd: uncached, unpriced_requests: unpriced }) {
  const [saved, without] = [uncached - cost, ` against ${usd(uncached)} uncached`];
  let note = "The same as with no caching";
  if (saved > 1e-9) note = [verdict("good", `${usd(saved)} saved`), without];
  if (saved < -1e-9) note = [verdict("bad", `${usd(-saved)} more`), without];
  return tile(
    "Cost",
    "Input and output, at list prices",
    usd(cost),
    bar(cost, Math.max(cost, uncached), "paid"),
    [note, unpriced > 0 && `. Leaves out ${plural(unpriced, "unpriced request")}`],
  );
}

function tokensTile(totals) {
  return tile(
    "Prompt tokens",
    "Read, written and uncached",
    compact(promptTokens(totals)),
    usageBar(totals),
    `${plural(totals.requests, "request")}, with no known price`,
  );
}

function lostTile(totals) {
  const { misses, requests, lost_tokens: tokens, lost_usd: dollars } = totals;
  const inDollars = isPriced(totals) && (dollars > 0 || tokens === 0);
  const share = `${count(misses)} of ${plural(requests, "request")}`;
  return tile(
    inDollars ? "Lost to misses" : "Tokens lost to misses",
    "What would have been read from the cache, but was not",
    inDollars ? usd(dollars ?? 0) : compact(tokens),
    inDollars ? bar(dollars, totals.cost_usd, "lost") : bar(tokens, promptTokens(totals), "lost"),
    misses === 0
      ? (isClear(totals) ? verdict("good", "Nothing reusable was lost") : "Not every request could be judged")
      : [inDollars ? `${compact(tokens)} tokens in ` : "In ", share],
  );
}

/** Not the read ratio: that leaves out writes, so a cache that rewrites half of its prompts can score 100%. */
function readShareTile(totals) {
  return tile(
    "Prompt tokens read",
    "read / (read + written + uncached)",
    percent(readShare(totals)),
    usageBar(totals),
    `${compact(totals.cache_read_input_tokens)} of ${compact(promptTokens(totals))} tokens`,
  );
}

function amortisationTile({ write_amortization: ratio, break_even: breakEven }) {
  const scale = Math.max(ratio ?? 0, 2 * (breakEven ?? 1));
  const pays = ratio >= breakEven;
  const gauge = bar(ratio, scale, pays ? "read" : "lost");
  let note = ratio == null ? "No writes were billed" : "Tokens read for each one written";
  if (ratio != null && breakEven != null) {
    gauge.children.push(h("span.threshold", { style: `left:${extent(breakEven, scale)}` }));
    const side = pays ? verdict("good", "Above") : verdict("bad", "Below");
    note = [side, ` the break-even of ${times(breakEven)}`];
  }
  return tile("Write amortisation", "read / written", times(ratio), gauge, note);
}

function firstTokenTile({ hit_first_token_s: hit, miss_first_token_s: miss }) {
  const [own, other] = hit == null ? ["a miss", "No hits to compare"] : ["a hit", "No misses to compare"];
  return tile(
    `First token on ${own}`,
    "Mean time from request to first token",
    duration(hit ?? miss),
    bar(hit ?? miss, Math.max(hit, miss), hit == null ? "lost" : "read"),
    hit != null && miss != null ? `Against ${duration(miss)} on a miss or a first write` : other,
  );
}
