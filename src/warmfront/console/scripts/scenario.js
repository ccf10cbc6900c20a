// The playground's scenario, and its outcome. The server works out every outcome: no rule is here.

import { call } from "./api.js";
import { remember, remembered, state, update } from "../../report/html/scripts/state.js";
import { amendView, currentView } from "./view.js";

export const OWN = "own";
export const PROVIDERS = { anthropic: "Claude", bedrock: "Bedrock", openai: "OpenAI", gemini: "Gemini" };

const presetsByRules = new Map();
let running = false;
let stale = false;
const markerEdits = [];

/** Show the lesson that the address names, or the user's own requests. */
export async function openPlayground() {
  const view = currentView();
  const rules = Object.hasOwn(PROVIDERS, view.rules) ? view.rules : "anthropic";
  try {
    if (!presetsByRules.has(rules)) presetsByRules.set(rules, (await call("presets", { query: { rules } })).presets);
  } catch (fault) {
    return update({ fault });
  }
  if (JSON.stringify(view) !== JSON.stringify(currentView())) return;
  const presets = presetsByRules.get(rules);
  const own = state.unsaved ? state.own : remembered("playground");
  const named = presets.find(({ name }) => name === view.lesson);
  const preset = named ?? (own == null && view.lesson !== OWN ? presets[0] : null);
  const variant = view.variant === "fixed" ? "fixed" : "mistake";
  markerEdits.length = 0;
  update({ rules, presets, preset, variant, own, scenario: preset?.[variant] ?? own ?? { ...presets[0].fixed, shows: null } });
  play();
}

/** A lesson stays one at any gap and count, but not with a request changed. */
export function editScenario(changes) {
  state.scenario = { ...state.scenario, ...changes };
  if (changes.requests || state.preset == null) leaveLesson();
  update({});
  play();
}

/** An edit of a lesson never replaces saved requests unasked. */
function leaveLesson() {
  if (!state.unsaved) state.own = remembered("playground");
  if (state.preset == null || state.own == null) keepAsOwn();
  else update({ variant: null, scenario: { ...state.scenario, shows: null } });
}

export function keepAsOwn() {
  state.own = state.scenario = { ...state.scenario, shows: null };
  state.preset = null;
  state.unsaved = !remember("playground", state.own);
  if (currentView().lesson !== OWN) amendView({ lesson: OWN, variant: null });
  update({});
}

export function forgetOwn() {
  remember("playground", (state.own = null));
  amendView({ lesson: null });
  openPlayground();
}

/** Ask for the next marker on a block: none, then each lifetime in turn. */
export function cycleMarker(request, block) {
  markerEdits.push({ request, block });
  leaveLesson();
  play();
}

/** One call at a time, so that answers come in order and quick edits share one. */
async function play() {
  stale = true;
  if (running) return;
  running = true;
  update({});
  while (stale || markerEdits.length > 0) {
    stale = false;
    await playOnce(state.scenario, markerEdits.shift());
  }
  running = false;
  update({});
}

async function playOnce(scenario, edit) {
  try {
    const outcome = await call("playground", { body: { ...scenario, cycle_marker: edit } });
    if (edit && state.scenario.requests === scenario.requests) {
      state.scenario = { ...state.scenario, requests: outcome.requests.map(({ text }) => text) };
      leaveLesson();
    }
    update({ outcome, fault: null });
  } catch (fault) {
    update({ fault });
  }
}

// Another tab has saved or forgotten the requests. An edit here must start from what it left.
addEventListener("storage", ({ key }) => {
  if (key !== "warmfront-playground" || state.presets == null) return;
  state.own = remembered("playground");
  if (state.preset == null) openPlayground();
});

export const isPlaying = () => running;
