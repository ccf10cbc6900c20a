// The sentence and the figures at the top of a page. `totals` has the names of `report --json`.

import { h } from "./dom.js";
import { compact, count, duration, extent, percent, plural, times, usd } from "./format.js";
import { bar, promptTokens, prose, usageBar, verdict } from "./parts.js";

export const isPriced = (totals) => totals.cost_usd != null;

export const readShare = (usage) => (promptTokens(usage) > 0 ? usage.cache_read_input_tokens / promptTokens(usage) : null);

const answered = (totals) => totals.requests - totals.failed_requests;

/** One request cannot read what it wrote. */
const readsNothing = (totals) => totals.cache_read_input_tokens === 0 && answered(totals) > 1;

/** The headline where there is no miss to show, unless all is well. */
function doubt(totals) {
  const { requests, failed_requests: failed } = totals;
  if (failed > 0 && failed === requests) return h("h1", h("em", "Every request failed"), `: ${count(failed)} of ${count(requests)}`);
  if (failed > 0) return h("h1", h("em", `${count(failed)} of ${count(requests)}`), " requests failed");
  if (totals.dropped_systems > 0) return h("h1", h("em", "The system prompt was dropped"), ` in ${plural(totals.dropped_systems, "request")}`);
  if (!totals.clear) return h("h1", "The log holds too little to rule out misses");
  if (readsNothing(totals)) return h("h1", h("em", "Nothing was read"), ` from the cache in ${plural(answered(totals), "request")}`);
  if (totals.predicted_requests > 0) return h("h1", `No cache misses are predicted for ${plural(requests, "request")}`);
  return null;
}

/** The server says whether each verdict was a hit or new. */
export const isClear = (totals) => totals.clear && doubt(totals) == null;

export function headline(totals) {
  const failures = totals.failed_requests > 0 && [", and ", h("em", `${count(totals.failed_requests)} failed`)];
  if (totals.misses === 0) return doubt(totals) ?? h("h1", `No cache misses in ${plural(totals.requests, "request")}`);
  const inTokens = `${compact(totals.lost_tokens)} tokens${totals.lost_seconds ? ` and about ${duration(totals.lost_seconds)} of prefill` : ""}`;
  const loss = totals.lost_usd > 0 ? usd(totals.lost_usd) : inTokens;
  return h("h1", totals.predicted_requests > 0 && "An estimated ", h("em", loss), ` lost to ${plural(totals.misses, "cache miss", "cache misses")}`, failures);
}

/** How many requests got each verdict, and whether the figures are bills. */
export function verdictLine({ verdicts, predicted_requests: predicted }) {
  const tones = { hit: "good", miss: "bad", new: "plain", failed: "bad", unjudged: "plain" };
  return h(
    "p.together.verdicts",
    Object.entries(verdicts).map(([name, requests]) => requests > 0 && verdict(tones[name], `${count(requests)} ${name}`)),
    predicted > 0 && h("span.tag", `Estimated by the rules for ${plural(predicted, "request")} with no response`),
  );
}

/** What sums alone show to be wrong. The report has notes of its own, from single requests. */
export function troubles(totals) {
  const { dropped_systems: dropped, unjudged } = totals;
  const unread =
    totals.cache_creation_input_tokens > 0
      ? "Prompts are written to the cache and never read, which costs more than no caching. Mark only what they share."
      : "Nothing is being cached. If these prompts share a start, it must come first, never vary, reach the model's minimum and be marked. `warmfront check` tests a request.";
  return [
    dropped > 0 && h("p.notice.alarm", prose(`In ${plural(dropped, "request")} the model never saw the system prompt. \`warmfront report\` says why.`)),
    totals.misses === 0 && !unjudged && readsNothing(totals) && h("p.notice.alarm", prose(unread)),
    unjudged > 0 && h("p.notice", prose(`No miss can be told in ${plural(unjudged, "request")}. \`warmfront report\` says why.`)),
  ];
}

export function savingsNotice(gateway) {
  if (gateway == null) return null;
  const { saved_usd: saved, paid_usd: paid, direct_usd: direct } = gateway;
  let balance = verdict("plain", "The proxy made no difference");
  if (!gateway.negligible) balance = saved > 0 ? verdict("good", `The proxy saved ${usd(saved)}`) : verdict("bad", `The proxy lost ${usd(-saved)}`);
  return h("p.notice.savings", h("strong", balance), ` against sending direct: input cost ${usd(paid)}, and would have cost an estimated ${usd(direct)}.`);
}

export function tiles(totals) {
  return h(
    "section.tiles",
    { "aria-label": "Totals" },
    isPriced(totals) ? costTile(totals) : tokensTile(totals),
    lostTile(totals),
    readShareTile(totals),
    readsPerWriteTile(totals),
    (totals.hit_first_token_s ?? totals.miss_first_token_s) != null && firstTokenTile(totals),
  );
}

function tile(title, hint, figure, gauge, note) {
  return h("div.card.tile", h("h2", { title: hint }, title), h("p.figure", figure), gauge, h("p.muted", note));
}

function costTile(totals) {
  const { input_cost_usd: cost, uncached_input_cost_usd: uncached, unpriced_requests: unpriced } = totals;
  const output = totals.cost_usd - cost;
  const [saved, without] = [uncached - cost, ` against ${usd(uncached)} uncached`];
  let note = "The same as with no caching";
  if (saved > 1e-9) note = [verdict(totals.clear ? "good" : "plain", `${usd(saved)} saved`), without];
  if (saved < -1e-9) note = [verdict("bad", `${usd(-saved)} more`), without];
  return tile(
    totals.predicted_requests > 0 ? "Estimated input cost" : "Input cost",
    "Reads, writes, uncached input and pings, at list prices",
    usd(cost),
    bar(cost, Math.max(cost, uncached), "paid"),
    [note, output > 1e-9 && `. Output cost another ${usd(output)}`, unpriced > 0 && `. Leaves out ${plural(unpriced, "unpriced request")}`],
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
    tokens === 0 && totals.verdicts.hit + totals.verdicts.new === 0 ? "Unknown" : inDollars ? usd(dollars ?? 0) : compact(tokens),
    inDollars ? bar(dollars, totals.input_cost_usd, "lost") : bar(tokens, promptTokens(totals), "lost"),
    misses === 0
      ? (isClear(totals) ? verdict("good", "Nothing reusable was lost") : !totals.clear ? "Not every request could be judged" : "No miss, but no all-clear either")
      : [inDollars ? `${compact(tokens)} tokens in ` : "In ", share],
  );
}

/** Not the read ratio: that leaves out writes, so a cache that rewrites half of its prompts can score 100%. */
function readShareTile(totals) {
  return tile(
    totals.predicted_requests > 0 ? "Predicted to be read" : "Prompt tokens read",
    "read / (read + written + uncached)",
    percent(readShare(totals)),
    usageBar(totals),
    `${compact(totals.cache_read_input_tokens)} of ${compact(promptTokens(totals))} tokens`,
  );
}

function readsPerWriteTile({ write_amortization: ratio, break_even: breakEven }) {
  const scale = Math.max(ratio ?? 0, 2 * (breakEven ?? 1));
  const pays = ratio >= breakEven;
  const gauge = bar(ratio, scale, pays ? "read" : "lost");
  let note = ratio == null ? "No writes were billed" : "Tokens read for each one written";
  if (ratio != null && breakEven != null) {
    gauge.children.push(h("span.threshold", { style: `left:${extent(breakEven, scale)}` }));
    const side = pays ? verdict("good", "Above") : verdict("bad", "Below");
    note = [side, ` the break-even of ${times(breakEven)}`];
  }
  return tile("Reads per write", "tokens read / written", times(ratio), gauge, note);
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
