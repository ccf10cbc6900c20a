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

/** A value that this browser has kept, or null. A browser may refuse a page its storage. */
export function remembered(name) {
  try {
    return JSON.parse(localStorage.getItem(`warmfront-${name}`));
  } catch {
    return null;
  }
}

/** Null forgets it. Says whether it worked. */
export function remember(name, value) {
  try {
    if (value == null) localStorage.removeItem(`warmfront-${name}`);
    else localStorage.setItem(`warmfront-${name}`, JSON.stringify(value));
    return true;
  } catch {
    return false;
  }
}

/** What the server embedded in the page. */
export function embedded() {
  return JSON.parse(document.getElementById("data").textContent);
}
