// Charts over time. `period` is `{totals, series, step_s, timed}`, with one item a bucket.

import { MOST_X_LABELS, chart } from "./chart.js";
import { h } from "./dom.js";
import { compact, count, day, dayAndMinute, duration, largest, minute, moment, percent, second, shortUsd, times, usd } from "./format.js";
import { isPriced, readShare } from "./headline.js";
import { TOKEN_KINDS, card, choice, legend } from "./parts.js";
import { state, update } from "./state.js";

const DAY_S = 86400;
const LABEL_STEPS_S = [1, 5, 10, 30, 60, 300, 600, 1800, 3600, 7200, 14400, 21600, 43200, DAY_S, 2 * DAY_S, 7 * DAY_S];

export function costCard(period) {
  const priced = isPriced(period.totals);
  const unit = priced ? (state.timelineUnit ?? "cost") : "tokens";
  const title = `${unit === "cost" ? "Input cost" : "Tokens"} ${period.timed ? "over time" : "in the log's order"}`;
  const units = { cost: "Cost", tokens: "Tokens" };
  return timeCard(
    "timeline",
    title,
    period,
    unit === "cost" ? costSeries(period.series) : tokenSeries(period.series),
    priced && choice("Unit", units, unit, (timelineUnit) => update({ timelineUnit })),
  );
}

export function readRatioCard(period) {
  const lines = [
    { name: "Of read and uncached input", fill: "disc", values: column(period.series, "read_ratio") },
    { name: "Of all input", fill: "square", values: period.series.map(readShare) },
  ];
  return timeCard("read-ratio", "Read ratio", period, { lines, ticks: [0, 0.5, 1], format: percent, tick: percent });
}

// Linear up to 1 and logarithmic above, so that a break-even of 0.28 shows beside a ratio of 100.
const toHeight = (ratio) => (ratio > 1 ? 1 + Math.log10(ratio) : ratio);
const toRatio = (height) => (height > 1 ? 10 ** (height - 1) : height);

export function amortisationCard(period) {
  const { series, totals } = period;
  const lines = [
    { name: "Read per token written", fill: "disc", values: column(series, "write_amortization").map(toHeight) },
    totals.break_even != null && { name: "Break-even", fill: "baseline", values: series.map(() => toHeight(totals.break_even)) },
  ].filter(Boolean);
  const top = Math.max(2, Math.ceil(largest(lines[0].values)));
  return timeCard("amortisation", "Reads per write", period, {
    lines,
    ticks: Array.from({ length: top + 1 }, (_, height) => height),
    format: (height) => times(toRatio(height)),
    tick: (height) => `${compact(toRatio(height))}×`,
  });
}

export function firstTokenCard(period) {
  const lines = [
    { name: "Hits", fill: "disc", values: column(period.series, "hit_first_token_s") },
    { name: "Misses and first writes", fill: "wedge", values: column(period.series, "miss_first_token_s") },
  ];
  return timeCard("first-token", "Time to first token", period, { lines, format: duration, tick: duration });
}

const column = (series, field) => series.map((bucket) => bucket[field]);

/** A bar is as high as its cost would be with no caching, unless misses made it dearer than that. */
function costSeries(series) {
  const positive = (amount) => series.map((bucket) => Math.max(0, amount(bucket) ?? 0));
  return {
    bars: [
      { name: "Not wasted", fill: "paid", values: positive((bucket) => bucket.input_cost_usd - bucket.lost_usd) },
      { name: "Lost to misses", fill: "lost", values: positive((bucket) => bucket.lost_usd) },
      { name: "Saved", fill: "saved", values: positive((bucket) => bucket.uncached_input_cost_usd - bucket.input_cost_usd) },
    ],
    format: usd,
    tick: shortUsd,
  };
}

export function tokenSeries(usages) {
  const bars = TOKEN_KINDS.map((kind) => ({ ...kind, values: column(usages, kind.field) }));
  return { bars, format: count, tick: compact };
}

function timeCard(id, title, period, drawn, control) {
  const all = [...(drawn.bars ?? []), ...(drawn.lines ?? [])];
  const hasValues = all.some(({ values }) => values.some((value) => value != null));
  return card(
    id,
    title,
    h("div.together", hasValues && all.length > 1 && legend(all), control),
    hasValues
      ? chart({ id, label: title, ...drawn, ...(period.timed ? timeAxis(period) : orderAxis(period)) })
      : h("p.nothing", "Nothing to show for this period."),
  );
}

function timeAxis({ series, step_s: step }) {
  const least = (step * series.length) / MOST_X_LABELS;
  const every = LABEL_STEPS_S.find((each) => each >= Math.max(least, step)) ?? least;
  const brief = every >= DAY_S ? day : every > DAY_S / 4 ? dayAndMinute : every < 60 ? second : minute;
  const zone = 60 * new Date(series[0].start_s * 1000).getTimezoneOffset();
  const full = step < 60 ? moment : dayAndMinute;
  return {
    title: (index) => `${duration(step)} from ${full(series[index].start_s)}`,
    xLabel: (index) => brief(series[index].start_s),
    // The first bucket after each round time of the viewer's own day.
    isLabelled: (index) => (series[index].start_s - zone + DAY_S) % every < step,
  };
}

/** Without times, a bucket's start counts the requests before it. */
function orderAxis({ series }) {
  return {
    title: (index) => {
      const { start_s: before, requests } = series[index];
      return requests > 1 ? `Requests ${count(before + 1)} to ${count(before + requests)}` : `Request ${count(before + 1)}`;
    },
    xLabel: (index) => count(series[index].start_s + 1),
  };
}
