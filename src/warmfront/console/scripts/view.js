// What the user is looking at, kept in the address: `#overview?window=day&finding=…`.
// It follows the `#`, which no browser sends to a server, so it reaches no access log.

export function currentView() {
  const [tab, ...query] = location.hash.slice(1).split("?");
  return { ...Object.fromEntries(new URLSearchParams(query.join("?"))), tab: tab || "overview" };
}

/** An empty value takes its field out. */
export function viewLink(changes) {
  const { tab, ...fields } = { ...currentView(), ...changes };
  const query = String(new URLSearchParams(Object.entries(fields).filter(([, value]) => value)));
  return `#${tab}${query && `?${query}`}`;
}

/** A step that Back undoes. */
export function goTo(changes) {
  history.pushState(null, "", viewLink(changes));
  dispatchEvent(new Event("hashchange"));
}

export const amendView = (changes) => history.replaceState(null, "", viewLink(changes));

export function viewFilters() {
  const { window = "", model = "", workspace = "" } = currentView();
  return { window, model, workspace };
}
