// The playground: a lesson, the two requests to edit, and what the cache makes of them.

import { blockLegend, blockList, blockStrip } from "../../report/html/scripts/blocks.js";
import { h } from "../../report/html/scripts/dom.js";
import { count, duration, plural } from "../../report/html/scripts/format.js";
import { costComparisonCard, outcomeSummary, sendsCard } from "./outcome.js";
import { card, choice, prose } from "../../report/html/scripts/parts.js";
import { choosePreset, cycleMarker, editScenario, isPlaying } from "./scenario.js";
import { state } from "../../report/html/scripts/state.js";
import { lifetime } from "../../report/html/scripts/words.js";

const GAPS_S = [0, 1, 2, 3, 10, 30, 60, 120, 180, 240, 290, 300, 360, 600, 900, 1800, 3000, 3540, 3600, 7200];
const MOST_SENDS = 30;

export function playground() {
  const { presets, outcome, fault } = state;
  const faultNotice = fault != null && h("p.notice.alarm.fault", { role: "alert" }, fault);
  if (presets == null || outcome == null) return faultNotice;
  const requests = h("div.columns", { key: "requests" }, outcome.requests.map(requestCard));
  const charts = h("div.columns", { key: "charts" }, sendsCard(outcome), costComparisonCard(outcome));
  return h(
    "div.playground",
    { "aria-busy": isPlaying() },
    h("ol.presets", { "aria-label": "Lessons" }, presets.map(presetButton)),
    h(
      "div.stack",
      { class: fault != null ? "outdated" : null },
      lessonCard(state.preset),
      outcomeSummary(outcome),
      // A lesson about timing has its point in the charts, which belong beside the sliders.
      state.preset.mistake.sends > 2 ? [charts, requests] : [requests, charts],
      faultNotice,
    ),
  );
}

function presetButton(preset, index) {
  const props = { "aria-pressed": preset === state.preset, onclick: () => choosePreset(preset, "mistake") };
  return h("li", h("button", props, h("span.rank", { "aria-hidden": true }, index + 1), preset.title));
}

function lessonCard(preset) {
  const { gap_s: gap, sends } = state.scenario;
  const variants = { mistake: "The mistake", fixed: "The fix" };
  return h(
    "section.card.stack.lesson",
    h("div.spread", h("h1", preset.title), choice("Scenario", variants, state.variant, (variant) => choosePreset(preset, variant))),
    h("p", prose(preset.lesson), " ", state.variant === "fixed" && h("strong", prose(preset.fix))),
    h(
      "div.columns",
      slider("Gap between requests", duration(gap), [0, GAPS_S.length - 1], GAPS_S.indexOf(gap), (at) => editScenario({ gap_s: GAPS_S[at] })),
      slider("Requests sent", sends > 2 ? `A, then B ${sends - 1} times` : "A, then B", [2, MOST_SENDS], sends, (to) => editScenario({ sends: to })),
    ),
  );
}

function slider(label, reading, [min, max], value, change) {
  const oninput = (event) => change(event.target.valueAsNumber);
  return h(
    "label.slider",
    h("span.spread", h("span.muted", label), h("b", { "aria-hidden": true }, reading)),
    h("input", { type: "range", min, max, value, "aria-valuetext": reading, oninput }),
  );
}

function requestCard(request, index) {
  const name = `Request ${"AB"[index]}`;
  const { blocks, rejections } = request;
  const lastShared = state.outcome.shared_blocks - 1;
  const editor = {
    "aria-label": `${name} as JSON`,
    spellcheck: "false",
    wrap: "off",
    rows: 12,
    value: state.scenario.requests[index],
    oninput: (event) => editScenario({ requests: state.scenario.requests.with(index, event.target.value) }),
  };
  return card(
    `request-${"ab"[index]}`,
    name,
    h("span.muted", `${plural(blocks.length, "block")}, ${count(request.tokens)} tokens`),
    h(
      "div.stack.request-editor",
      rejections.map((reason) => h("p.notice.alarm", h("strong", "The API would answer 400: "), reason)),
      blockStrip(blocks),
      blockList(blocks, {
        marker: (block, position) => block.markable && markerButton(block, () => cycleMarker(index, position)),
        below: (_, position) => position === lastShared && h("p.shared-end", "Shared prefix ends"),
      }),
      blockLegend(blocks),
      h("p.muted.hint", "Press + to add a marker, press a marker to change it, or edit the request:"),
      h("textarea", editor),
    ),
  );
}

function markerButton({ path, marker_ttl_s: ttl }, onclick) {
  const now = ttl == null ? "none" : lifetime(ttl);
  return h(
    "button.marker",
    { class: ttl == null ? "unset" : null, "aria-label": `Marker on ${path}: ${now}`, title: "Add, lengthen or remove a marker", onclick },
    ttl == null ? "+" : `◆ ${now}`,
  );
}
