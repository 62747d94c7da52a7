// Makes and changes elements. Children are nodes or text, so no text can become markup.
export function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

export const button = (text, properties) => element("button", { type: "button", ...properties }, text);

export function show(node, text) {
  Object.assign(node, { textContent: text, hidden: !text });
}

// Scrolls to the node, which on a phone lies below the form.
export function reveal(node) {
  node.scrollIntoView({ block: "nearest" });
}

// Changes an input as the user would, so that the change is stored.
export function change(input, properties) {
  Object.assign(input, properties).dispatchEvent(new Event("input", { bubbles: true }));
}
