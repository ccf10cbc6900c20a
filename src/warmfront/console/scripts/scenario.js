// The playground's scenario, and its outcome. The server works out every outcome: no rule is here.

import { call } from "./api.js";
import { state, update } from "../../report/html/scripts/state.js";

let running = false;
let stale = false;
const markerEdits = [];

export async function openPlayground() {
  if (state.presets != null) return;
  try {
    const { presets } = await call("presets");
    state.presets = presets;
    choosePreset(presets[0], "mistake");
  } catch (error) {
    update({ fault: error.message });
  }
}

export function choosePreset(preset, variant) {
  markerEdits.length = 0;
  update({ preset, variant, scenario: preset[variant] });
  play();
}

export function editScenario(changes) {
  update({ variant: null, scenario: { ...state.scenario, ...changes } });
  play();
}

/** Ask for the next marker on a block: none, then each lifetime in turn. */
export function cycleMarker(request, block) {
  markerEdits.push({ request, block });
  update({ variant: null });
  play();
}

/** One call at a time, so that answers come in order and quick edits share one. */
async function play() {
  stale = true;
  if (running) return;
  running = true;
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
    }
    update({ outcome, fault: null });
  } catch (error) {
    update({ fault: error.message });
  }
}

export const isPlaying = () => running;
