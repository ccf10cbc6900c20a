// The page is a function of one state object. Each module names the fields that it owns.

import { patch } from "./dom.js";

export const state = {};
let view = null;

export function mount(pageView) {
  view = pageView;
  update({});
}

export function update(changes) {
  Object.assign(state, changes);
  const focused = document.activeElement;
  patch(document.getElementById("page"), [view()]);
  // An element that moved among its siblings has lost the focus.
  if (focused?.isConnected && focused !== document.activeElement) {
    focused.focus({ preventScroll: true });
  }
}

/** What the server embedded in the page. */
export function embedded() {
  return JSON.parse(document.getElementById("data").textContent);
}
