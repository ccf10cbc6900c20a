// Views describe elements with `h`, and `patch` changes the page only where it differs from them.
// So an update keeps focus, selected text and scroll positions, and a string is never markup.

const SVG = "http://www.w3.org/2000/svg";
// A user can change these behind the attribute's back, so they are compared with the element.
const LIVE_PROPERTIES = new Set(["value", "checked"]);
const described = new WeakMap();

/** `h("p.note", {title: "x"}, "text", [more])`. Children that are null or false are left out. */
export function h(selector, ...rest) {
  const [tag, ...classes] = selector.split(".");
  const hasProps = rest[0]?.constructor === Object && !("tag" in rest[0]);
  const props = hasProps ? { ...rest.shift() } : {};
  props.class = [...classes, props.class].filter(Boolean).join(" ") || null;
  return { tag, props, children: rest };
}

export function patch(parent, children) {
  const unused = new Map([...parent.childNodes].map((node) => [described.get(node)?.key, node]));
  const placed = keyed(children, "").map(([key, view]) => {
    const node = unused.get(key) ?? create(parent, view);
    unused.delete(key);
    return [key, view, node];
  });
  for (const node of unused.values()) node.remove();
  placed.forEach(([key, view, node], index) => {
    const present = parent.childNodes[index] ?? null;
    if (present !== node) parent.insertBefore(node, present);
    refresh(node, view);
    described.set(node, { key, props: view.props });
  });
}

/** Without a key of its own a child is known by its slot, which an absent sibling does not shift. */
function keyed(children, slot) {
  return children.flatMap((child, index) => {
    if (Array.isArray(child)) return keyed(child, `${slot}${index}.`);
    if (child == null || child === false) return [];
    return [[`${slot}${child.props?.key ?? index}:${child.tag}`, child]];
  });
}

function create(parent, view) {
  if (!view.tag) return document.createTextNode("");
  const isSvg = view.tag === "svg" || parent.namespaceURI === SVG;
  return isSvg ? document.createElementNS(SVG, view.tag) : document.createElement(view.tag);
}

function refresh(node, view) {
  if (!view.tag) {
    if (node.data !== String(view)) node.data = view;
    return;
  }
  patch(node, view.children);
  const old = described.get(node)?.props ?? {};
  for (const name of Object.keys({ ...old, ...view.props })) {
    if (name !== "key") setProperty(node, name, view.props[name], old[name]);
  }
}

function setProperty(node, name, value, old) {
  if (name.startsWith("on")) node[name] = value ?? null;
  else if (LIVE_PROPERTIES.has(name)) {
    if (String(node[name]) !== String(value)) node[name] = value;
  } else if (value === old) return;
  // The content security policy refuses a style attribute, but not the style object.
  else if (name === "style") node.style.cssText = value ?? "";
  else if (value == null || (value === false && !name.startsWith("aria-"))) {
    node.removeAttribute(name);
  } else node.setAttribute(name, value);
}
