// Calls to the server that sent the console, with the admin key once the user has given one.

import { update } from "../../report/html/scripts/state.js";

// Session storage ends with the tab, and unlike a cookie is never sent on another site's behalf.
const KEY_ITEM = "warmfront-admin-key";
// Relative to the page, which a reverse proxy may serve under a prefix.
const API = `${location.origin}${location.pathname.replace(/\/$/, "")}/api`;

export const hasKey = () => sessionStorage.getItem(KEY_ITEM) != null;
export const rememberKey = (key) => sessionStorage.setItem(KEY_ITEM, key);

function silence() {
  throw new Error("The server does not answer. Is warmfront still running?");
}

/** The answer's JSON. Throws an Error whose message can be shown, with `status` if one came. */
export async function call(route, { query = {}, body, patienceMs } = {}) {
  const headers = hasKey() ? { Authorization: `Bearer ${sessionStorage.getItem(KEY_ITEM)}` } : {};
  const post = body && {
    method: "POST",
    headers: { ...headers, "Content-Type": "application/json" },
    body: JSON.stringify(body),
  };
  // A frozen process still takes connections, and would keep a call waiting for ever.
  const signal = patienceMs ? AbortSignal.timeout(patienceMs) : null;
  const response = await fetch(`${API}/${route}?${new URLSearchParams(query)}`, { headers, signal, ...post }).catch(silence);
  if (response.ok) return response.json().catch(silence);
  const answer = await response.json().catch(() => null);
  const message = answer?.error?.message ?? `The server answered ${response.status}.`;
  if (response.status === 401) update({ keyRequest: message });
  throw Object.assign(new Error(message), { status: response.status, place: answer?.place });
}
